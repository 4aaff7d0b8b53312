use crate::job::Job;
use anyhow::Result;
pub struct Plan {
    pub tokens_per_pass: usize,
    pub checkpoints_layers: bool,
}
impl Plan {
    pub fn new(job: &Job) -> Result<Self> {
        let usual = if job.device.is_cpu() { 1024 } else { 2048 };
        Ok(Self {
            tokens_per_pass: job.args.tokens_per_pass.map_or(usual, Into::into),
            checkpoints_layers: job.args.checkpointing,
        })
    }
    pub fn summary(&self) -> String {
        format!("a pass takes up to {} tokens", self.tokens_per_pass)
    }
}
