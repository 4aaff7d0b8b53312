//! A whole model, with its adapter merged in.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::GgmlDType::{self, *};
use candle_core::{Device, Tensor};
use candle_fused::pretrained::StreamedTensor;
use candle_fused::quantized::fitting_type;

use super::{Exported, Model, in_order_of_file};
use crate::data::Description;
use crate::export::merged_parts;
use crate::gguf::container::{Planned, Writer, file_type_of, name_of};
use crate::gguf::layout::{Form, HEAD, Slot, TABLE};
use crate::gguf::{settings, vocabulary};
use crate::source::Source;

/// Of the layout of the quantized types.
const QUANTIZATION_VERSION: usize = 2;

/// Writes a model with its tokenizer and chat template, and its matrices in the type `kind`. It holds one tensor
/// at a time, and `path` is not touched until the file is whole.
///
/// ```no_run
/// use candle_finetune::export::export_gguf;
/// use candle_finetune::gguf::type_named;
/// use candle_finetune::source::Source;
///
/// export_gguf(&Source::find("finetuned")?, "tuned.gguf".as_ref(), type_named("q8_0")?)?;
/// # Ok::<(), anyhow::Error>(())
/// ```
pub fn export_gguf(source: &Source, path: &Path, kind: GgmlDType) -> Result<Exported> {
    write(source, path, kind).with_context(|| format!("cannot export to {}", path.display()))
}

fn write(source: &Source, path: &Path, kind: GgmlDType) -> Result<Exported> {
    let Model { architecture, config, stream, slots, is_tied } = Model::open(source, path)?;
    ensure!(
        is_tied[1] || architecture.may_have_own_head(),
        "the LM head differs from the token embeddings, and llama.cpp always ties the two for {}",
        architecture.name()
    );
    let mut notes = Vec::new();
    let (mut metadata, factors) = settings::describe(&config, &slots, &mut notes)
        .context("llama.cpp cannot run this model")?;
    let text = Description::read(source.base.folder(), source.adapter.as_deref())?;
    vocabulary::pack(&text, config.vocab_size, &mut metadata, &mut notes)
        .context("llama.cpp cannot use this tokenizer")?;
    metadata.set("general.type", "model");
    metadata.set("general.file_type", file_type_of(kind)?);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);

    let mut plan = plan(&slots, kind, &mut notes)?;
    let vector = |(name, values): (&str, &[f32])| Planned {
        name: name.to_owned(),
        dims: vec![values.len()],
        kind: F32,
    };
    plan.extend(factors.tensors().map(vector));
    let mut writer = Writer::create(path, &metadata, plan)?;
    for slot in &slots {
        for key in &slot.keys {
            append(&mut writer, stream.take(key, &slot.shape)?, slot)?;
        }
    }
    for (_, values) in factors.tensors() {
        writer.append(&Tensor::new(values, &Device::Cpu)?)?;
    }
    stream.finish()?;
    Ok(Exported { bytes: writer.finish()?, notes })
}

fn plan(slots: &[Slot], kind: GgmlDType, notes: &mut Vec<String>) -> Result<Vec<Planned>> {
    let head = if slots.iter().any(|slot| slot.name == HEAD) { HEAD } else { TABLE };
    // As in llama.cpp, the head keeps six bits, since its errors go straight into the logits.
    let head_kind = if matches!(kind, F32 | F16 | BF16 | Q8_0) { kind } else { Q6K };
    let (mut plan, mut misfits) = (Vec::new(), 0);
    for slot in slots {
        let wanted = if slot.name == head { head_kind } else { kind };
        let own = match slot.shape[..] {
            [_, columns] if slot.form != Form::Router => {
                let own = fitting_type(wanted, columns).unwrap_or(F16);
                misfits += usize::from(own != wanted);
                own
            }
            _ => F32,
        };
        plan.push(Planned { name: slot.name.clone(), dims: slot.dims(), kind: own });
    }
    if misfits > 0 {
        notes.push(format!(
            "matrices that are stored in a larger type, since their rows do not divide into blocks of {}: {misfits}",
            name_of(kind)?
        ));
    }
    Ok(plan)
}

fn append(writer: &mut Writer, tensor: StreamedTensor, slot: &Slot) -> Result<()> {
    let values = match slot.form {
        Form::PlusOne => (tensor.values + 1.0)?,
        _ => in_order_of_file(tensor.values, slot)?,
    };
    let update = match tensor.update {
        Some([a, b]) => Some([a, in_order_of_file(b, slot)?]),
        None => None,
    };
    merged_parts(&values, update.as_ref()).try_for_each(|part| writer.append(&part?.merged))
}
