//! Each planted bug is caught, and its correct twin passes.

use crate::harness::{Buffer, Kernel, Outcome, Source, assert_fails};

static BUGS: Source = Source::new("bugs.cu");

fn run(name: &str, blocks: u32, bug: i32) -> Outcome {
    let (x, y) = (Buffer::new(&Vec::from_iter(0..64)), Buffer::<i32>::unwritten(64));
    BUGS.kernel(name).run(blocks, 64, &[&x, &y, &bug])
}

macro_rules! planted {
    ($($name:ident, $blocks:literal, $message:literal;)*) => {$(
        #[test]
        fn $name() {
            assert_fails(run(stringify!($name), $blocks, 1), $message);
            run(stringify!($name), $blocks, 0).unwrap();
        }
    )*};
}

planted! {
    write_past_end, 1, "out of bounds: 4 bytes at offset 256 of 256 in Global";
    read_before_start, 1, "out of bounds: 4 bytes at offset -4 of 256 in Global";
    shared_overrun, 1, "out of bounds: 4 bytes at offset 256 of 256 in Shared";
    local_overrun, 1, "out of bounds: 4 bytes at offset 64 of 64 in Local";
    misaligned, 1, "misaligned 16-byte access at offset 4";
    unwritten_global, 1, "read of unwritten memory at offset 0 of 256 in Global";
    unwritten_shared, 2, "read of unwritten memory at offset 0 of 256 in Shared";
    shared_race, 1, "after write by block 0 thread 0 with no barrier between in Shared";
    missing_barrier, 1, "with no barrier between in Shared";
    missing_warp_barrier, 1, "race: read at offset 4 after write by block 0 thread 1";
    global_race, 2, "after write by block 0 thread 0 with no barrier between in Global";
    lost_update, 1, "race: write at offset 0 after read by block 0";
    mixed_width_race, 1, "race: write at offset 37 after write by block 0 thread 2";
    exited_lane, 1, "shuffle reads inactive lane 5";
    divergent_barrier, 1, "threads wait at different barriers";
    failed_assertion, 1, "assertion failed";
    fence, 1, "unsupported instruction";
}

#[test]
fn an_error_names_the_kernel_the_thread_and_the_line() {
    for part in ["719: write_past_end:", "block 0 thread 63 at `st.global.", "(bugs.cu:7)"] {
        assert_fails(run("write_past_end", 1, 1), part);
    }
}

#[test]
fn stale_and_wild_pointers() {
    let (freed, y) = (Buffer::new(&[0; 64]).address, Buffer::<i32>::unwritten(64));
    let copy = BUGS.kernel("write_past_end");
    assert_fails(copy.run(1, 64, &[&freed, &y, &0]), "use after free");
    assert_fails(copy.run(1, 64, &[&0u64, &y, &0]), "wild pointer 0x0");
}

#[test]
fn invalid_launches() {
    let (kernel, y) = (BUGS.kernel("bounded"), Buffer::<i32>::unwritten(1));
    kernel.run(2, 128, &[&y]).unwrap();
    assert_fails(kernel.run(1, 129, &[&y]), "1: bounded: invalid launch");
    assert_fails(kernel.run_3d([1; 3], [64, 3, 1], &[&y]), "limit of 128 threads");
    assert_fails(kernel.run_3d([1; 3], [1, 1, 65], &[&y]), "invalid launch: block");
    for grid in [[0, 1, 1], [1 << 31, 1, 1], [1, 65536, 1], [1, 1, 65536]] {
        assert_fails(kernel.run_3d(grid, [1; 3], &[&y]), "invalid launch: grid");
    }
    assert_fails(kernel.run(1, 32, &[]), "argument 0 is missing");
    let one_byte_more = Kernel { shared_bytes: 1, ..kernel };
    assert_fails(one_byte_more.run(1, 32, &[&y]), "49153 bytes of shared memory");
}

#[test]
fn threads_share_an_input_and_keep_their_errors_apart() {
    let values = Vec::from_iter(0..64);
    let x = Buffer::new(&values);
    unsafe { ptxsim::api::stream::cuStreamSynchronize() };
    let succeed = || {
        let y = Buffer::<i32>::unwritten(64);
        BUGS.kernel("write_past_end").run(1, 64, &[&x, &y, &0]).unwrap();
        assert_eq!(y.read(64).unwrap(), values);
    };
    let overrun = || assert_fails(run("write_past_end", 1, 1), "out of bounds");
    let misalign = || assert_fails(run("misaligned", 1, 1), "misaligned 16");
    std::thread::scope(|scope| {
        for job in [&succeed as &(dyn Fn() + Sync), &succeed, &overrun, &misalign] {
            scope.spawn(move || (0..300).for_each(|_| job()));
        }
    });
}
