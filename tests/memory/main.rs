//! How much memory the CPU path needs, counted by the allocator. It is one test, since the count is
//! global.

mod exhaustion;
mod graphs;
mod loops;
mod ops;

use candle_core::{Device, Module, Result, Var};
use candle_fused::Linear;
use op_table as table;
use test_support::allocator;

#[global_allocator]
static ALLOCATOR: allocator::Counting = allocator::Counting;

type Check = fn() -> Result<()>;

fn random(dims: &[usize]) -> Result<Var> {
    Var::rand(-1f32, 1.0, dims, &Device::Cpu)
}

#[test]
fn the_crate_needs_no_more_memory_than_it_promises() -> Result<()> {
    // In a pool of known size, and after its threads have made the buffers that they keep for products.
    rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(|| {
        let square = random(&[512, 512])?;
        Linear::new(square.detach(), None).forward(&square)?;
        let small = random(&[64, 64])?;
        rayon::broadcast(|_| small.matmul(&small)).into_iter().collect::<Result<Vec<_>>>()?;
        [ops::CHECKS, graphs::CHECKS, loops::CHECKS, exhaustion::CHECKS]
            .concat()
            .iter()
            .try_for_each(|check| check())
    })
}
