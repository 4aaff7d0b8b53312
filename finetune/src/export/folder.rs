//! A whole model in transformers' format.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_fused::pretrained::{TensorStream, set_config_dtype};
use serde_json::Value;

use super::staging::Staging;
use super::tensor_file::TensorFile;
use super::{Decoder, Entry, Exported, companions, encoder, merged_parts};
use crate::precision::require_in_range;
use crate::source::Source;
use crate::text_encoder;

const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
/// Rounding gets a note if it changes the adapter's updates by more than this share of their norm.
const NOTED_ROUNDING: f64 = 0.1;

/// Writes a language model, a classifier or an embedder, with its adapter merged in, as a folder that transformers
/// or sentence-transformers loads. It holds one tensor at a time. `path` must be new or empty, and is not touched
/// until the folder is whole.
///
/// `dtype` is f32, f16 or bf16. Without one, each tensor gets that of the model which was tuned.
///
/// ```no_run
/// use candle_finetune::export::export_folder;
/// use candle_finetune::source::Source;
///
/// export_folder(&Source::find("finetuned")?, "merged".as_ref(), None)?;
/// # Ok::<(), anyhow::Error>(())
/// ```
pub fn export_folder(source: &Source, path: &Path, dtype: Option<DType>) -> Result<Exported> {
    write(source, path, dtype).with_context(|| format!("cannot export to {}", path.display()))
}

fn write(source: &Source, path: &Path, dtype: Option<DType>) -> Result<Exported> {
    let staging = Staging::new(path)?;
    let mut config = companions::config_of(source)?;
    let (stream, entries) = if text_encoder::Config::is_of_encoder(&config) {
        encoder::open(source, &config)?
    } else {
        let decoder = Decoder::open(source)?;
        decoder.amend(&mut config);
        let entries = decoder.entries();
        (decoder.stream, entries)
    };
    companions::require_fitting_head(source, &config, &entries)?;

    // A run has saved its weights in the dtype that they trained in.
    let of_all = dtype.or(dtype_before_run(&source.settings).filter(|_| source.has_saved_base()));
    let main = of_all.unwrap_or_else(|| most_common_dtype(&entries));
    let mut planned = Vec::new();
    for entry in &entries {
        let own = of_all.or(entry.stored_as).unwrap_or(main);
        if let Some(stored_as) = entry.stored_as {
            ensure!(stored_as.is_float(), "{} is in {stored_as:?}, expected floats", entry.key);
        }
        ensure!(DTYPES.contains(&own), "{} is in {own:?}, expected f32, f16 or bf16", entry.key);
        planned.push((entry, own));
    }

    config.as_object_mut().into_iter().for_each(|keys| set_config_dtype(keys, main));
    std::fs::write(staging.path().join("config.json"), format!("{config:#}\n"))?;
    companions::copy(source, staging.path())?;
    let exported = write_tensors(stream, &planned, &staging.path().join("model.safetensors"))?;
    staging.finish()?;
    Ok(exported)
}

fn write_tensors(
    stream: TensorStream,
    planned: &[(&Entry, DType)],
    path: &Path,
) -> Result<Exported> {
    let header = planned.iter().map(|(entry, dtype)| (&*entry.name, *dtype, &*entry.shape));
    let mut file = TensorFile::create(path, header.collect())?;
    // The squared norms of all updates, and of the errors of rounding their sums.
    let (mut changes, mut errors) = (0.0, 0.0);
    for &(Entry { key, name, shape, .. }, dtype) in planned {
        let tensor = stream.take(key, shape)?;
        for part in merged_parts(&tensor.values, tensor.update.as_ref()) {
            let part = part?;
            require_in_range(&part.merged.flatten_all()?.to_vec1()?, dtype)
                .with_context(|| name.clone())?;
            let rounded = part.merged.to_dtype(dtype)?;
            file.append(name, &rounded).with_context(|| name.clone())?;
            if let Some(change) = part.change {
                changes += squared_norm(&change)?;
                errors += squared_norm(&(rounded.to_dtype(DType::F32)? - part.merged)?)?;
            }
        }
    }
    stream.finish()?;
    let share = (errors / changes).sqrt();
    let note = (changes > 0.0 && share > NOTED_ROUNDING).then(|| {
        format!(
            "rounding to 16 bits has changed the adapter's updates by {:.0}%; `--dtype f32` keeps them",
            100.0 * share
        )
    });
    Ok(Exported { bytes: file.finish()?, notes: note.into_iter().collect() })
}

fn squared_norm(values: &Tensor) -> Result<f64> {
    Ok(values.sqr()?.sum_all()?.to_scalar::<f32>()?.into())
}

/// That of the model which a run began from. Older runs have only its config.
fn dtype_before_run(settings: &Value) -> Option<DType> {
    let config = &settings["config"];
    let names = [&settings["source-dtype"], &config["dtype"], &config["torch_dtype"]];
    match names.into_iter().find_map(Value::as_str)? {
        "BF16" | "bfloat16" => Some(DType::BF16),
        "F16" | "float16" => Some(DType::F16),
        "F32" | "float32" => Some(DType::F32),
        _ => None,
    }
}

/// By the number of values.
fn most_common_dtype(entries: &[Entry]) -> DType {
    let values_in = |dtype: &DType| -> usize {
        let own = entries.iter().filter(|entry| entry.stored_as == Some(*dtype));
        own.map(|entry| entry.shape.iter().fold(1, |all, &size| size.saturating_mul(all)))
            .fold(0, usize::saturating_add)
    };
    DTYPES.into_iter().max_by_key(values_in).unwrap_or(DType::F32)
}
