//! Takes an AdamW step of an unedited model for each line of its input, and prints the time and memory.
//! tools/pytorch/bench_models.py drives it, with the arguments MODEL FOLDER BATCH PRECISION.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use candle::{DType, Device, IndexOp, Tensor, safetensors};
use candle_fused_transformers::models::{
    bert, convnext, debertav2, dinov2, llama, resnet, siglip, whisper, xlm_roberta,
};
use candle_fused_transformers::training;
use candle_nn::pretrained::Weights;
use candle_nn::{AdamW, Optimizer, Precision, VarBuilder, loss, with_precision};
use test_support::{memory, profile};

type Model = Box<dyn FnMut(&Tensor) -> candle::Result<Tensor>>;

/// The model, as a function from the batch's input to the logits.
fn build(
    name: &str,
    folder: &Path,
    vb: VarBuilder<'static>,
    prompt: Option<Tensor>,
) -> Result<Model> {
    let config = || std::fs::read(folder.join("config.json"));
    Ok(match name {
        "smollm2" => {
            let config =
                serde_json::from_slice::<llama::LlamaConfig>(&config()?)?.into_config(false);
            let mut cache = llama::Cache::new(true, vb.dtype(), &config, vb.device())?;
            let model = llama::Llama::load(vb, &config)?;
            Box::new(move |ids| model.forward(ids, 0, &mut cache))
        }
        "minilm" => {
            let head = candle_nn::linear(384, 2, vb.pp("classifier"))?;
            let model = bert::BertModel::load(vb, &serde_json::from_slice(&config()?)?)?;
            Box::new(move |ids| {
                model.forward(ids, &ids.zeros_like()?, None)?.i((.., 0))?.apply(&head)
            })
        }
        "roberta" => {
            let config = serde_json::from_slice(&config()?)?;
            let model = xlm_roberta::XLMRobertaForSequenceClassification::new(2, &config, vb)?;
            Box::new(move |ids| model.forward(ids, &ids.ones_like()?, &ids.zeros_like()?))
        }
        "deberta" => {
            let (config, labels) =
                (serde_json::from_slice(&config()?)?, [(0, "a".into()), (1, "b".into())]);
            let model = debertav2::DebertaV2SeqClassificationModel::load(
                vb.pp("deberta"),
                &config,
                Some(labels.into()),
            )?;
            Box::new(move |ids| model.forward(ids, None, None))
        }
        "dinov2" => {
            let model = dinov2::Dinov2ForImageClassification::new(
                &serde_json::from_slice(&config()?)?,
                2,
                vb,
            )?;
            Box::new(move |images| images.apply(&model))
        }
        "siglip" => {
            let model = siglip::Model::new(&serde_json::from_slice(&config()?)?, vb)?;
            let prompt = prompt.context("the batch has no prompt")?;
            Box::new(move |images| Ok(model.forward(images, &prompt)?.0))
        }
        "whisper" => {
            let mut model =
                whisper::model::Whisper::load(&vb, serde_json::from_slice(&config()?)?)?;
            let prompt = prompt.context("the batch has no prompt")?;
            Box::new(move |mel| {
                let audio = model.encoder.forward(mel, true)?;
                let text = model.decoder.forward(&prompt, &audio, true)?;
                model.decoder.final_linear(&text)
            })
        }
        "resnet18" => {
            let model = resnet::resnet18(1000, vb)?;
            Box::new(move |images| images.apply(&model))
        }
        "convnext" => {
            let model = convnext::convnext(&convnext::Config::atto(), 1000, vb)?;
            Box::new(move |images| images.apply(&model))
        }
        _ => bail!("there is no model {name}"),
    })
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, folder, batch, precision] = &arguments[..] else {
        println!("run tools/pytorch/bench_models.py");
        return Ok(());
    };
    let (device, new) = (Device::Cpu, (name == "minilm").then_some("classifier"));
    let precision = if precision == "mixed" { Precision::Bf16 } else { Precision::Full };
    let batch = safetensors::load(batch, &device)?;
    let weights = Weights::open(folder, DType::F32, &device)?
        .initialize(new.as_slice())?
        .with_labels(&["a", "b"]);
    let mut model =
        build(name, folder.as_ref(), weights.var_builder(), batch.get("prompt").cloned())?;
    let mut optimizer = AdamW::new_lr(weights.trainable()?.all_vars(), 1e-5)?;
    for _ in std::io::stdin().lines() {
        let started = Instant::now();
        let (loss, profile) = profile::kernel_times(&device, || {
            let logits = training(|| with_precision(precision, || model(&batch["input"])))?;
            let loss = loss::cross_entropy(&logits, &batch["targets"])?;
            optimizer.backward_step(&loss)?;
            loss.to_scalar::<f32>()
        });
        let seconds = started.elapsed().as_secs_f64();
        println!(
            "{}",
            serde_json::json!({ "loss": loss?, "seconds": seconds, "peak_mib": memory::peak_mib()?, "profile": profile })
        );
    }
    Ok(())
}
