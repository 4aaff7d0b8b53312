//! A model in a file, presented as transformers would have it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device};
use candle_fused::pretrained::{LazyTensor, Weights};
use tempfile::TempDir;

use super::architecture::Architecture;
use super::container::{Container, Stored, quoted, tensor_from};
use super::layout::{self, Form, Slot};
use super::settings::{self, RopeFactors};
use super::vocabulary;
use crate::causal_lm::Config;

/// A GGUF file of a model that the decoder supports.
///
/// ```no_run
/// use candle_core::{DType, Device};
/// use candle_finetune::causal_lm::{CausalLm, Config};
/// use candle_finetune::data::Encoder;
/// use candle_finetune::gguf::GgufModel;
///
/// let file = GgufModel::open("my-model.gguf")?;
/// let weights = file.weights(DType::F32, &Device::Cpu)?;
/// let model = CausalLm::new(&Config::read(file.folder())?, weights.var_builder())?;
/// let encoder = Encoder::read(file.folder(), None, "2026-01-31")?;
/// # Ok::<(), anyhow::Error>(())
/// ```
pub struct GgufModel {
    path: PathBuf,
    container: Arc<Container>,
    slots: Vec<Slot>,
    folder: TempDir,
    start: Option<String>,
}

impl GgufModel {
    /// Reads the header, and checks that the file has just the tensors of the model that it describes.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn read(path: &Path) -> Result<Self> {
        let mut container = Container::open(path)?;
        require_whole_model(&container)?;
        let (metadata, factors) = (&container.metadata, RopeFactors::in_file(&container)?);
        let architecture = Architecture::in_file(metadata)?;
        let has = |name: &str| container.tensors.contains_key(name);
        let mut json =
            settings::config_json(metadata, &has, &factors, vocabulary::size(metadata)?)?;
        let config =
            Config::from_json(&json).context("its metadata, converted to a config.json")?;
        let head = (!config.is_tied).then_some("lm_head.weight");
        let slots = layout::slots(architecture, &config, "model", head);
        require_same_tensors(&container, &slots, &factors)?;

        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let unpacked = vocabulary::unpack(metadata, architecture, folder.path())?;
        for (key, id) in unpacked.ids {
            json[key] = id.into();
        }
        std::fs::write(folder.path().join("config.json"), format!("{json:#}\n"))?;
        container.metadata = Default::default();
        Ok(Self {
            path: path.to_owned(),
            container: Arc::new(container),
            slots,
            folder,
            start: unpacked.start,
        })
    }

    /// A chat template of your own as llama.cpp would follow it with this file, which may add a start token.
    pub fn chat_template(&self, source: &str) -> String {
        vocabulary::printing_start(source, self.start.as_deref())
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A temporary folder with the model's config, tokenizer and chat template as transformers' files.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The bytes of the quantized tensors, and their share of all values.
    pub fn quantized_part(&self) -> (u64, f64) {
        let (mut bytes, mut quantized, mut all) = (0, 0.0, 0.0);
        for stored in self.container.tensors.values() {
            let (kind, values) = (stored.kind, stored.dims.iter().product::<usize>());
            all += values as f64;
            if kind.block_size() > 1 {
                bytes += (values / kind.block_size() * kind.type_size()) as u64;
                quantized += values as f64;
            }
        }
        (bytes, quantized / all)
    }

    /// The tensors under transformers' keys. Quantized matrices stay quantized and frozen, unless
    /// [`Weights::keep_float`] names them.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<Weights> {
        let mut tensors = BTreeMap::new();
        for slot in &self.slots {
            let (stored, shared) = (&self.container.tensors[&slot.name], Arc::new(slot.clone()));
            for (part, key) in slot.keys.iter().enumerate() {
                let (container, stored, slot) =
                    (self.container.clone(), stored.clone(), shared.clone());
                let read = move || read_part(&container, &stored, &slot, part);
                tensors.insert(key.clone(), LazyTensor::new(&shared.shape, read));
            }
        }
        Ok(Weights::from_lazy(tensors, self.folder(), dtype, device)?)
    }
}

fn require_whole_model(Container { metadata, .. }: &Container) -> Result<()> {
    if let Some(kind) = metadata.optional::<&str>("general.type")?.filter(|&kind| kind != "model") {
        bail!("general.type is {}, expected a whole model", quoted(kind))
    }
    let parts = metadata.optional::<usize>("split.count")?.unwrap_or(1);
    ensure!(parts <= 1, "it is one of {parts} parts; join them with `llama-gguf-split --merge`");
    Ok(())
}

fn require_same_tensors(
    container: &Container,
    slots: &[Slot],
    factors: &RopeFactors,
) -> Result<()> {
    let mut others: BTreeSet<&str> = container.tensors.keys().map(String::as_str).collect();
    for Slot { name, .. } in slots {
        ensure!(others.remove(name.as_str()), "it lacks the tensor {name}");
    }
    for slot in slots {
        let (dims, expected) = (&container.tensors[&slot.name].dims, slot.dims());
        // llama.cpp leaves out leading dimensions of size 1.
        let is_one = |size: &&usize| **size == 1;
        ensure!(
            dims.iter().skip_while(is_one).eq(expected.iter().skip_while(is_one)),
            "the tensor {} has the shape {dims:?}, expected {expected:?} by its settings",
            slot.name
        );
    }
    match others.into_iter().find(|&other| factors.tensors().all(|(name, _)| name != other)) {
        Some(name) => bail!("it has the tensor {}, which the decoder does not use", quoted(name)),
        None => Ok(()),
    }
}

/// The tensor of the slot's key number `part`.
fn read_part(
    container: &Container,
    stored: &Stored,
    slot: &Slot,
    part: usize,
) -> candle_core::Result<QTensor> {
    let size = stored.bytes / slot.keys.len();
    let bytes = container.bytes(stored, part * size..(part + 1) * size)?;
    if slot.shape.len() == 2 {
        return tensor_from(
            stored.kind,
            &slot.shape,
            &reordered(bytes, size / slot.shape[0], slot),
        );
    }
    let values = tensor_from(stored.kind, &slot.shape, &bytes)?.dequantize(&Device::Cpu)?;
    let values = if slot.form == Form::PlusOne { (values - 1.0)? } else { values };
    let values = reordered(values.to_vec1::<f32>()?, 1, slot);
    QTensor::quantize(&candle_core::Tensor::new(values, &Device::Cpu)?, GgmlDType::F32)
}

/// Rows of `width` entries, in transformers' order. A block never spans two rows, so nothing is rounded again.
fn reordered<T: Copy>(rows: Vec<T>, width: usize, slot: &Slot) -> Vec<T> {
    let Some(order) = slot.row_order() else { return rows };
    let mut moved = rows.clone();
    for (row, place) in rows.chunks(width).zip(order) {
        moved[place as usize * width..][..width].copy_from_slice(row);
    }
    moved
}
