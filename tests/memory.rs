//! How much memory the CPU ops need, counted by the allocator. It is one test, since the count is
//! global.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_fused::loss::CrossEntropy;
use candle_fused::{Embedding, Linear, Window, backward, checkpoint, ops};

struct Counting;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The most bytes that `work` holds at once, and the bytes that its result still holds.
fn bytes<T>(work: impl Fn() -> Result<T>) -> Result<(usize, usize)> {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let _result = work()?;
    Ok((PEAK.load(Relaxed) - before, LIVE.load(Relaxed).saturating_sub(before)))
}

fn random(dims: &[usize]) -> Result<Var> {
    Var::rand(-1f32, 1.0, dims, &Device::Cpu)
}

#[test]
fn ops_need_no_more_memory_than_they_promise() -> Result<()> {
    // In a pool of known size, and after its threads have made the buffers that they keep for products.
    rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(|| {
        let square = random(&[512, 512])?;
        Linear::new(square.detach(), None).forward(&square)?;
        [
            forward_linear,
            attention,
            pooling,
            wide_window,
            few_fibers,
            checkpointing,
            handing_over,
            tied_table,
        ]
        .iter()
        .try_for_each(|check| check())
    })
}

fn forward_linear() -> Result<()> {
    let (tokens, classes) = (4096, 128_000);
    let (hidden, weight, target) = (
        random(&[tokens, 4])?,
        random(&[classes, 4])?,
        Tensor::zeros(tokens, DType::U32, &Device::Cpu)?,
    );
    let (peak, _) =
        bytes(|| backward(&CrossEntropy::new().forward_linear(&hidden, &weight, None, &target)?))?;
    let logits = tokens * classes * 4;
    assert!(peak < logits / 7, "{peak} bytes for {logits} of logits");
    Ok(())
}

fn attention() -> Result<()> {
    let peak = |length| {
        let x = random(&[1, 1, length, 8])?;
        bytes(|| backward(&ops::sdpa(&x, &x, &x, None, true, 1.0, 1.0)?)).map(|(peak, _)| peak)
    };
    let (short, long) = (peak(2048)?, peak(8192)?);
    assert!(long < 5 * short && long < 8192 * 8192 * 4 / 16, "{short} and {long} bytes");
    Ok(())
}

fn wide_window() -> Result<()> {
    let x = random(&[1, 1, 1, 1 << 16])?;
    let (peak, _) = bytes(|| ops::max_pool2d(&x, Window::new((1, 1024), 1)))?;
    assert!(peak < 8 * 4 * x.elem_count(), "{peak} bytes");
    Ok(())
}

fn few_fibers() -> Result<()> {
    let x = random(&[1 << 18, 2])?;
    let (peak, _) = bytes(|| ops::softmax(&x, 0))?;
    assert!(peak < 4 * 4 * x.elem_count(), "{peak} bytes");
    Ok(())
}

fn pooling() -> Result<()> {
    let (x, window) = (random(&[8, 16, 64, 64])?, Window::new(5, 1).padding(2));
    let (outputs, slack) = (x.elem_count(), 256 << 10);
    let (max, _) = bytes(|| ops::max_pool2d(&x, window))?;
    let (energy, _) = bytes(|| ops::min_channel_energy_conv2d(&x, window))?;
    assert!(
        max < 5 * outputs + slack && energy < 4 * outputs + outputs / 16 + slack,
        "{max} and {energy} bytes"
    );
    Ok(())
}

fn checkpointing() -> Result<()> {
    let x = random(&[100_000])?;
    let segment = |xs: &[Tensor]| (0..10).try_fold(xs[0].clone(), |x, _| ops::silu(&x));
    let (_, held) = bytes(|| checkpoint(segment, &[x.as_tensor().clone()]))?;
    assert!(held < 2 * 4 * x.elem_count(), "{held} bytes");
    Ok(())
}

/// The output, its gradient and the variable's gradient, without Candle's zeros and their sum.
fn handing_over() -> Result<()> {
    let x = random(&[100_000])?;
    let (peak, _) = bytes(|| backward(&ops::silu(&x)?))?;
    assert!(peak < 7 * 4 * x.elem_count() / 2, "{peak} bytes");
    Ok(())
}

fn tied_table() -> Result<()> {
    let (table, ids) = (random(&[50_000, 64])?, Tensor::new(&[3u32, 9], &Device::Cpu)?);
    let (lookup, head) = (
        Embedding::new(table.as_tensor().clone(), 64),
        Linear::new(table.as_tensor().clone(), None),
    );
    let (peak, _) = bytes(|| backward(&ids.apply(&lookup)?.apply(&head)?))?;
    assert!(peak < 3 * 4 * table.elem_count() / 2, "{peak} bytes");
    Ok(())
}
