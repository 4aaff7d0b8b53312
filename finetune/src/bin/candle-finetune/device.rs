//! The flag `--device`.

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_fused::distributed::Group;

pub fn device(name: Option<&str>, group: &Group) -> Result<Device> {
    let ordinal = match name {
        None => return Ok(group.device()?),
        Some("cpu") => return Ok(Device::Cpu),
        Some("cuda") => None,
        Some(name) => {
            let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
            Some(ordinal.context("--device is not cpu, cuda or cuda:N")?)
        }
    };
    ensure!(cfg!(feature = "cuda"), "this build has no CUDA; install it with `--features cuda`");
    let device = ordinal.map_or_else(|| group.device(), Device::new_cuda)?;
    ensure!(device.is_cuda(), "no CUDA GPU was found; pass --device cpu");
    Ok(device)
}
