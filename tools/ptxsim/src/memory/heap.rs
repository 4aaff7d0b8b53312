//! Global memory. Each allocation sits in the middle of an address window that is never reused, so
//! a stray or stale pointer cannot land in another allocation.

use super::Region;
use super::order::LastWrite;
use crate::{Result, lock};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub const CAPACITY: usize = 8 << 30;
const WINDOW_BITS: u32 = 36;
/// Aligned to 256 bytes, as the driver promises, and no better.
const START_IN_WINDOW: u64 = (1 << (WINDOW_BITS - 1)) + 256;

/// Locked for one request at a time and never two at once, so threads cannot deadlock.
pub type Allocation = Arc<Mutex<Region>>;

struct Heap {
    live: BTreeMap<u64, Allocation>,
    last_window: u64,
    bytes_in_use: usize,
}

static HEAP: Mutex<Heap> =
    Mutex::new(Heap { live: BTreeMap::new(), last_window: 0, bytes_in_use: 0 });

/// Window 0 is not on the heap: it holds kernels' variables.
pub fn window(address: u64) -> u64 {
    address >> WINDOW_BITS
}

/// The address of the allocation in the window that `address` points into.
pub fn start(address: u64) -> u64 {
    (window(address) << WINDOW_BITS) + START_IN_WINDOW
}

pub fn bytes_free() -> usize {
    CAPACITY - lock(&HEAP).bytes_in_use
}

pub fn allocate(size: usize) -> Result<u64> {
    let mut heap = lock(&HEAP);
    if size > CAPACITY - heap.bytes_in_use {
        return Err(format!("out of memory: no room for {size} bytes"));
    }
    heap.bytes_in_use += size;
    heap.last_window += 1;
    let window = heap.last_window;
    heap.live.insert(window, Arc::new(Mutex::new(Region::unwritten(size))));
    Ok(start(window << WINDOW_BITS))
}

pub fn free(address: u64) -> Result<()> {
    let size = lock(&*look_up(address)?).size();
    if address != start(address) {
        return Err(format!("free of the interior pointer {address:#x}"));
    }
    let mut heap = lock(&HEAP);
    heap.live.remove(&window(address)).ok_or("double free")?;
    heap.bytes_in_use -= size;
    Ok(())
}

/// The allocation at `address`, for use on this thread's stream.
pub fn find(address: u64) -> Result<Allocation> {
    let allocation = look_up(address)?;
    lock(&allocation).last_write.require_visible()?;
    Ok(allocation)
}

fn look_up(address: u64) -> Result<Allocation> {
    let heap = lock(&HEAP);
    heap.live.get(&window(address)).cloned().ok_or_else(|| {
        let was_live = (1..=heap.last_window).contains(&window(address));
        format!("{} {address:#x}", if was_live { "use after free at" } else { "wild pointer" })
    })
}

pub fn read(address: u64, length: usize, consume: impl FnOnce(&[u8])) -> Result<()> {
    if length != 0 {
        consume(lock(&*find(address)?).read(address.wrapping_sub(start(address)), length)?);
    }
    Ok(())
}

pub fn write(address: u64, length: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
    if length != 0 {
        let allocation = find(address)?;
        let mut region = lock(&allocation);
        fill(region.overwrite(address.wrapping_sub(start(address)), length)?);
        region.last_write = LastWrite::now();
    }
    Ok(())
}
