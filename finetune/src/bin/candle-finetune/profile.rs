//! The facts about a task and its model that the rest of the command goes by.

use std::ops::RangeInclusive;

use candle_finetune::footprint::Footprint;

/// What a task is called, and its defaults.
pub struct Profile {
    pub name: &'static str,
    /// PEFT's `task_type`.
    pub peft_task: &'static str,
    /// A decoder writes text and pads its batches. An encoder's texts lie end to end.
    pub is_decoder: bool,
    /// Whether a LoRA is saved with its base, which transformers needs to load a classifier.
    pub saves_base: bool,
    /// Whether the model as it was is needed beside the one that trains.
    pub has_reference: bool,
    pub learning_rate: f64,
    pub lora_learning_rate: f64,
    pub batch_size: usize,
    pub tokens_per_pass: usize,
    /// Little data gets more than three epochs, until the run has so many steps.
    pub least_steps: usize,
    pub held_out_share: f64,
    /// How many examples that share may come to. If it comes to fewer, none is held out.
    pub held_out_counts: RangeInclusive<usize>,
}

/// What a model's config says of its size.
#[derive(Clone)]
pub struct Shape {
    pub footprint: Footprint,
    /// The default targets of a LoRA.
    pub linear_layers: &'static [&'static str],
    /// The most tokens of a text.
    pub max_length: usize,
}
