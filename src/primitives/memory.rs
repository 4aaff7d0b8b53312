//! What allocators do with freed memory.

/// Makes the allocator keep the memory that this process frees, and returns whether it could. That
/// takes Linux with glibc; elsewhere, choose a global allocator that does so, such as mimalloc.
///
/// By default glibc hands large blocks back to the system, and a training step then spends much of
/// its time faulting the same pages in again. After this call the process stays at its peak size.
/// It acts on the whole process and cannot be undone, so the crate never calls it for you. Threads
/// other than the main one still hand back blocks of over 64 MiB.
///
/// Under the feature `cuda`, every GPU's memory pool keeps its memory too, as PyTorch's does. Otherwise each
/// wait for the device gives it back, and the next step has to map it again.
pub fn keep_freed_memory() -> bool {
    // Without a GPU that has a pool, there is nothing to keep.
    #[cfg(feature = "cuda")]
    let _ = crate::cuda::keep_freed_memory();
    crate::cpu::keep_freed_memory()
}
