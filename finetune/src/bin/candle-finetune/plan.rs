//! Estimates a run's peak memory before the model loads, and picks passes that fit.

use anyhow::{Result, bail};
use candle_core::DType;
use candle_finetune::footprint::Footprint;
use candle_finetune::source::Base;
use candle_fused::quantized::{GgmlDType, fitting_type};
use indicatif::DecimalBytes;

use crate::args::Precision;
use crate::job::Job;
use crate::kinds::Passes;
use crate::memory::{self, Memory};

/// Smaller passes would be slower than checkpointing.
const SMALLEST_PASS: usize = 256;
/// What the allocator loses between activations of changing sizes.
const FRAGMENTATION: f64 = 1.15;
/// The loss makes the logits of at least so many tokens at a time.
const LOGIT_ROWS: usize = 256;

/// The passes that the flags ask for, or else the fastest that fit. They come with a line for the user.
pub fn choose(job: &Job) -> Result<(Passes, String)> {
    let Memory { used, free } = memory::of(job)?;
    let estimate = Estimate::new(job)?;
    let candidates = candidates(job, estimate.batch_tokens());
    let size = |bytes: f64| DecimalBytes((used + bytes) as u64);
    let peaks = Vec::from_iter(candidates.iter().map(|&passes| estimate.peak(passes)));
    let Some(place) = peaks.iter().position(|&peak| peak <= free) else {
        bail!(
            "the run needs about {} of memory, even with small micro-batches and gradient checkpointing, but only {} is available; {}",
            size(peaks.into_iter().fold(f64::INFINITY, f64::min)),
            size(free),
            estimate.advice(free)
        )
    };
    let (passes, mut line) = (candidates[place], format!("memory: about {}", size(peaks[place])));
    if place > 0 {
        let checkpointing =
            if passes.checkpoints_layers { " and gradient checkpointing" } else { "" };
        line += &format!(
            ", with micro-batches of {} tokens{checkpointing}, to stay within {}",
            passes.tokens_per_pass,
            size(free)
        );
    }
    Ok((passes, line))
}

/// The ways to take a batch, the fastest first.
fn candidates(job: &Job, batch_tokens: usize) -> Vec<Passes> {
    let mut usual = job.profile.tokens_per_pass;
    // A decoder's LoRA on the CPU is as fast with half as many.
    if job.profile.is_decoder && job.adapters.is_some() && job.setup.device.is_cpu() {
        usual /= 2;
    }
    let given = job.args.shared.tokens_per_pass;
    let halves = std::iter::successors(Some(given.map_or(usual, Into::into)), |&tokens| {
        (tokens > SMALLEST_PASS).then(|| (tokens / 2).max(SMALLEST_PASS))
    });
    // A batch in one pass needs no sums of gradients, which can outweigh its activations.
    let sizes = halves.chain(given.is_none().then_some(batch_tokens));
    let with_each_size = |checkpoints_layers| {
        sizes.clone().map(move |tokens_per_pass| Passes { tokens_per_pass, checkpoints_layers })
    };
    [job.args.checkpointing, true].into_iter().flat_map(with_each_size).collect()
}

/// In bytes, beyond what the process has already.
struct Estimate<'a> {
    job: &'a Job<'a>,
    footprint: &'a Footprint,
    weights: f64,
    /// What the copies of a matrix take while it is read, for each value.
    loading: f64,
    /// The tokens of the longest example.
    longest: usize,
    mean_length: f64,
}

impl<'a> Estimate<'a> {
    fn new(job: &'a Job) -> Result<Self> {
        let footprint = &job.shape.footprint;
        let float = job.dtype_of_weights().size_in_bytes() as f64;
        let bytes_of = |kind: GgmlDType| kind.type_size() as f64 / kind.block_size() as f64;
        let of_matrices = footprint.matrices.iter().map(|&([rows, columns], count)| {
            let kind = job.setup.quantize.and_then(|kind| fitting_type(kind, columns));
            count * (rows * columns) as f64 * kind.map_or(float, bytes_of)
        });
        let mut weights: f64 = of_matrices.sum();
        let mut loading =
            2.0 * job.setup.stored_dtype.map_or(4.0, |dtype| dtype.size_in_bytes() as f64);
        if let (Base::Gguf(file), Some(_)) = (&job.setup.source.base, &job.adapters) {
            let (quantized, share) = file.quantized_part();
            weights = quantized as f64 + (1.0 - share) * weights;
            // Blocks take about a byte at most, and are copied twice.
            loading = if share > 0.9 { 3.0 } else { loading };
        }
        if job.profile.has_reference && job.adapters.is_none() {
            weights *= 2.0;
        }
        let longest = job.lengths.iter().max().map_or(0, |&tokens| tokens as usize);
        let mean_length =
            job.lengths.iter().copied().map(f64::from).sum::<f64>() / job.lengths.len() as f64;
        Ok(Self { job, footprint, weights, loading, longest, mean_length })
    }

    fn sizes(&self) -> impl Iterator<Item = (f64, f64)> {
        self.footprint
            .matrices
            .iter()
            .map(|&([rows, columns], count)| ((rows * columns) as f64, count))
    }

    fn peak(&self, passes: Passes) -> f64 {
        let loading = self.loading * self.sizes().map(|(values, _)| values).fold(0.0, f64::max);
        let stepping = self.trained(passes) + FRAGMENTATION * self.activations(passes);
        self.weights + if self.job.setup.device.is_cpu() { stepping.max(loading) } else { stepping }
    }

    /// The gradients and the optimizer's state, and a LoRA's own weights.
    fn trained(&self, passes: Passes) -> f64 {
        let (args, ranks) = (self.job.args, self.job.setup.group.size() as f64);
        let moments = if args.eight_bit_moments { 2.1 } else { 8.0 } / ranks;
        let has_parts =
            args.accumulate > 1 || ranks > 1.0 || self.batch_tokens() > passes.tokens_per_pass;
        let sums = if has_parts { 4.0 } else { 0.0 };
        match &self.job.adapters {
            Some(adapters) => {
                adapters.rank() as f64 * self.footprint.values_per_rank * (8.0 + moments + sums)
            }
            None => {
                // A gradient in bf16 has a remainder beside it, and the head's is summed in f32 first.
                let values: f64 = self.sizes().map(|(values, count)| values * count).sum();
                let head = (self.footprint.vocab_size * self.footprint.hidden_size) as f64;
                values * (4.0 + moments + sums) + 4.0 * head
            }
        }
    }

    fn batch_tokens(&self) -> usize {
        let examples = self.job.batch_size().get().div_ceil(self.job.setup.group.size());
        let examples = examples.min(self.job.training_examples);
        let padded = examples.saturating_mul(self.longest);
        // Without padding, few batches are much longer than the mean one.
        let packed = (1.25 * self.mean_length * examples as f64) as usize + self.longest;
        if self.job.profile.is_decoder { padded } else { padded.min(packed) }
    }

    fn activations(&self, passes: Passes) -> f64 {
        let (sizes, layers) = (self.footprint, &self.footprint.saved_by_layers);
        let tokens = passes.tokens_per_pass.min(self.batch_tokens()).max(self.longest);
        let size = if self.job.precision() == Precision::F32 { 4.0 } else { 2.0 };
        let largest = size * layers.iter().copied().fold(0.0, f64::max);
        let saved = match passes.checkpoints_layers {
            true => 4.0 * (layers.len() * sizes.hidden_size) as f64 + largest,
            false => size * layers.iter().sum::<f64>(),
        };
        let logit_rows = (tokens / 16).max(LOGIT_ROWS).min(tokens);
        let logits = 4.0 * self.footprint.copies_of_logits * (logit_rows * sizes.vocab_size) as f64;
        // A layer's backward holds about as much again as it has saved.
        tokens as f64 * (saved + largest) + logits
    }

    /// The flags that would save the most.
    fn advice(&self, free: f64) -> String {
        let (args, mut steps) = (self.job.args, Vec::new());
        if args.resume {
            return "free some memory, or pass --memory GB if more is available".to_owned();
        }
        let is_coarse = self
            .job
            .setup
            .quantize
            .is_some_and(|kind| kind.type_size() * 8 < kind.block_size() * 5);
        if self.job.adapters.is_none() {
            steps.push("--lora 16");
            steps.extend((!args.eight_bit_moments).then_some("--eight-bit-moments"));
        }
        if !is_coarse && !self.job.setup.source.base.is_quantized() {
            steps.push(if self.job.adapters.is_some() {
                "--quantize q4_k"
            } else {
                "--lora 16 --quantize q4_k"
            });
        }
        if self.job.setup.quantize.is_none() && self.job.dtype_of_weights() == DType::F32 {
            steps.push("--precision bf16");
        }
        if self.weights < free {
            steps.extend((self.job.precision() == Precision::F32).then_some("--precision mixed"));
            steps.extend((self.longest > SMALLEST_PASS).then_some("a lower --max-length"));
        }
        steps.push("a smaller model");
        format!("try {}, or pass --memory GB if more is available", steps.join(", or "))
    }
}
