//! The tests of the public API. They run on CUDA when that feature is on, and on the CPU otherwise.

#[allow(dead_code, reason = "the example and the benchmark use the rest")]
#[path = "../../examples/finetune/llama.rs"]
mod llama;
#[path = "../table/mod.rs"]
mod table;
#[path = "../../examples/finetune/trainee.rs"]
mod trainee;

mod adapter_owners;
mod adapter_tokens;
mod candle_faults;
mod changed_values;
mod checker;
mod checkpoints;
mod custom_ops;
mod drop_in;
mod errors;
mod every_method;
mod every_op;
mod fixtures;
mod formulas;
mod functions;
mod fused_lora;
mod gathered_checks;
mod hard_inputs;
mod hooks;
mod images;
mod layout;
mod lora;
mod models;
mod modes;
mod no_grad;
mod optimizer;
mod passes;
mod paths;
mod pretrained;
mod quantized;
mod random_formulas;
mod random_graphs;
mod recurrent;
mod reexports;
mod saved_folders;
mod seeding;
mod state_files;
mod step_folders;
mod support;
mod tiny_lm;
mod training;
