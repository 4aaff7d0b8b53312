//! An adapter alone, for llama.cpp's `--lora`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_core::quantized::GgmlDType;

use super::{Exported, Model, in_order_of_file};
use crate::data::Description;
use crate::gguf::container::{Container, Metadata, Planned, Writer};
use crate::gguf::layout::{Form, HEAD, TABLE};
use crate::gguf::{architecture, settings, vocabulary};
use crate::source::Source;

const MERGED_INSTEAD: &str = "export a merged model instead";

/// Writes the factors of a source's adapter in f32. `path` is not touched until the file is whole.
pub fn export_gguf_adapter(source: &Source, path: &Path) -> Result<Exported> {
    write(source, path).with_context(|| format!("cannot export to {}", path.display()))
}

fn write(source: &Source, path: &Path) -> Result<Exported> {
    let folder = source.adapter.as_deref().context("this is a whole model, expected an adapter")?;
    let model = Model::open(source, path)?;
    if let Ok(Container { metadata, .. }) = Container::open(path) {
        ensure!(
            metadata.optional("general.type")? == Some("adapter"),
            "it holds a whole model, which the adapter would replace; expected another name"
        );
    }
    settings::describe(&model.config, &model.slots, &mut Vec::new())
        .context("llama.cpp cannot run this model")?;
    let updates = updates(&model)?;
    model.stream.finish()?;

    // llama.cpp scales each update by alpha over its own rank, so that is taken out of b.
    let alpha = updates.iter().map(|(_, [a, _])| a.dims()[0]).max();
    let alpha = alpha.context("the adapter changes nothing")? as f64;
    let mut tensors = Vec::new();
    for (name, [a, b]) in updates {
        let b = (b * (a.dims()[0] as f64 / alpha))?;
        // It looks up rows of the table's first factor, so those of the transpose are wanted, both by rank.
        let [first, second] = if name == TABLE { [b, a.t()?] } else { [a, b] };
        tensors.extend([(format!("{name}.lora_a"), first), (format!("{name}.lora_b"), second)]);
    }
    let mut metadata = Metadata::default();
    metadata.set(architecture::KEY, model.architecture.name());
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", alpha);

    let base = Description::read(source.base.folder(), None)?;
    let notes = vocabulary::notes_for_adapter(
        &base,
        &Description::read(source.base.folder(), Some(folder))?,
    );
    let planned = |(name, values): &(String, Tensor)| Planned {
        name: name.clone(),
        dims: values.dims().to_vec(),
        kind: GgmlDType::F32,
    };
    let mut writer = Writer::create(path, &metadata, tensors.iter().map(planned).collect())?;
    tensors.iter().try_for_each(|(_, values)| writer.append(values))?;
    Ok(Exported { bytes: writer.finish()?, notes })
}

/// The factors a and b for each tensor of the base's file that has some.
fn updates(model: &Model) -> Result<Vec<(String, [Tensor; 2])>> {
    let shares_table = model.is_tied[0] && model.architecture.may_tie_head();
    let mut updates = Vec::new();
    for slot in &model.slots {
        for key in &slot.keys {
            let tensor = model.stream.take(key, &slot.shape)?;
            ensure!(
                !tensor.is_replaced,
                "the adapter replaces all of {key}, and llama.cpp's adapters hold only low-rank updates; {MERGED_INSTEAD}"
            );
            let Some([a, b]) = tensor.update else { continue };
            ensure!(
                slot.form != Form::Stacked,
                "the adapter changes the expert {key}; {MERGED_INSTEAD}"
            );
            ensure!(
                !(shares_table && [TABLE, HEAD].contains(&slot.name.as_str())),
                "the adapter changes {key}, as training new tokens does, and llama.cpp cannot adapt token embeddings that are tied to the LM head; {MERGED_INSTEAD}"
            );
            updates.push((slot.name.clone(), [a, in_order_of_file(b, slot)?]));
        }
    }
    Ok(updates)
}
