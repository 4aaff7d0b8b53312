//! What the simulator has recorded on this thread.

#![allow(dead_code, reason = "each test uses a part")]

/// # Safety
/// The simulator exports `name` with the signature `F`.
unsafe fn function<F: Copy>(name: &std::ffi::CStr) -> F {
    // SAFETY: the name ends in a NUL, and the caller vouches for the signature.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        assert!(
            !symbol.is_null(),
            "this test needs the simulator: run it under tools/with-cuda-sim"
        );
        std::mem::transmute_copy(&symbol)
    }
}

#[derive(Debug)]
pub struct Launch {
    pub kernel: String,
    pub requested: f64,
    pub stored: f64,
    /// Bytes written, and distinct bytes read: a second read of a byte is the cache's business.
    pub moved: f64,
    pub sectors: f64,
    pub warps: f64,
    pub blocks: f64,
}

/// The kernels and the copies to the host since the last call.
pub fn launches() -> Vec<Launch> {
    let mut log = vec![0u8; 1 << 22];
    // SAFETY: that is its signature, and it stays within the buffer.
    let len = unsafe {
        let take: unsafe extern "C" fn(*mut u8, usize) -> usize = function(c"ptxsimTakeLaunches");
        take(log.as_mut_ptr(), log.len())
    };
    let parse = |line: &str| {
        let (kernel, numbers) = line.split_once(' ').unwrap();
        let numbers: Vec<f64> = numbers.split(' ').map(|number| number.parse().unwrap()).collect();
        let [loaded, stored, distinct, sectors, warps, blocks] = numbers[..] else {
            panic!("{line}")
        };
        let (requested, moved) = (loaded + stored, distinct + stored);
        Launch { kernel: kernel.to_owned(), requested, stored, moved, sectors, warps, blocks }
    };
    str::from_utf8(&log[..len]).unwrap().lines().map(parse).collect()
}

#[derive(Debug, Default)]
#[repr(C)]
pub struct Counts {
    /// Kernels, and products of cuBLAS.
    pub launches: u64,
    /// Memsets, and copies within the device.
    pub fills: u64,
    pub waits: u64,
    pub uploads: u64,
    pub allocations: u64,
}

/// The counts since the last call. With `only_counting`, nothing is computed from now on, so any size is quick.
pub fn counts(only_counting: bool) -> Counts {
    let mut counts = Counts::default();
    // SAFETY: that is its signature.
    let take: extern "C" fn(&mut Counts, bool) = unsafe { function(c"ptxsimTakeCounts") };
    take(&mut counts, only_counting);
    counts
}
