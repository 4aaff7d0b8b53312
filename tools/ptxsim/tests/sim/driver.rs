//! The driver's calls other than launches, and cuRAND's.

use crate::harness::{Buffer, Kernel, assert_fails, outcome};
use ptxsim::api::{curand::*, device::*, launch::*, memory::*, ptxsimTakeCounts, stream::*};
use std::ptr::{null, null_mut};

#[test]
fn the_device_is_an_ampere_with_the_multiprocessors_of_an_h100() {
    for (attribute, expected) in [(16, 132), (75, 8), (76, 0)] {
        let mut value = -1;
        outcome(unsafe { cuDeviceGetAttribute(&mut value, attribute) }).unwrap();
        assert_eq!(value, expected);
    }
    assert_fails(outcome(unsafe { cuDeviceGet(&mut 0, 1) }), "101");
}

#[test]
fn copies_are_checked() {
    let (from, to) = (Buffer::<u8>::unwritten(8), Buffer::<u8>::unwritten(8));
    let copy = |length| outcome(unsafe { cuMemcpyDtoDAsync_v2(to.address, from.address, length) });
    outcome(unsafe { cuMemsetD8Async(from.address, 7, 6) }).unwrap();
    assert_fails(copy(7), "unwritten memory at offset 6");
    assert_fails(copy(9), "out of bounds");
    copy(6).unwrap();
    assert_eq!(to.read(6).unwrap(), [7; 6]);
    assert_fails(to.read(8), "unwritten memory at offset 6");
}

#[test]
fn allocations_are_checked() {
    let address = Buffer::<u8>::unwritten(8).address;
    assert_fails(outcome(unsafe { cuMemFreeAsync(address) }), "use after free");
    let live = Buffer::<u8>::unwritten(8);
    assert_fails(outcome(unsafe { cuMemFreeAsync(live.address + 1) }), "interior pointer");
    assert_fails(outcome(unsafe { cuMemAllocAsync(&mut 0, 1 << 50) }), "2: out of memory");
}

#[test]
fn modules_are_checked() {
    let mut module = null();
    assert_fails(outcome(unsafe { cuModuleLoadData(&mut module, c"ELF".as_ptr()) }), "not PTX");
    let too_new = c".version 9.0\n.target sm_90a\n";
    assert_fails(outcome(unsafe { cuModuleLoadData(&mut module, too_new.as_ptr()) }), "is sm_90");
    let cut_short = c".version 9.0\n.target sm_75\n.entry broken()\n{\nret;";
    outcome(unsafe { cuModuleLoadData(&mut module, cut_short.as_ptr()) }).unwrap();
    for (name, message) in [(c"absent", "no kernel named absent"), (c"broken", "cut short")] {
        let status = unsafe { cuModuleGetFunction(&mut null(), module, name.as_ptr()) };
        assert_fails(outcome(status), message);
    }
}

#[test]
fn events_measure_time_once_recorded() {
    let (mut event, mut elapsed) = (null_mut(), -1.);
    unsafe {
        outcome(cuEventCreate(&mut event)).unwrap();
        assert_fails(outcome(cuEventElapsedTime_v2(&mut elapsed, event, event)), "never recorded");
        outcome(cuEventRecord(event)).unwrap();
        outcome(cuEventElapsedTime_v2(&mut elapsed, event, event)).unwrap();
        outcome(cuEventDestroy_v2(event)).unwrap();
    }
    assert_eq!(elapsed, 0.);
}

#[test]
fn normal_numbers_have_the_requested_moments() {
    let (mut generator, buffer) = (Generator::default(), Buffer::<f32>::unwritten(10_000));
    let mut generate = |count| {
        outcome(unsafe { curandGenerateNormal(&mut generator, buffer.address, count, 3., 2.) })
    };
    assert_fails(generate(9), "105");
    generate(10_000).unwrap();
    let values = buffer.read(10_000).unwrap();
    let moment = |power| values.iter().map(|x| (x - 3.).powi(power)).sum::<f32>() / 1e4;
    assert!(moment(1).abs() < 0.1 && (moment(2) - 4.).abs() < 0.2);
}

const IDLE: &std::ffi::CStr = c".version 9.0
.target sm_80
.entry idle(.param .u32 a, .param .u64 b)
.maxntid 256, 1, 1
.minnctapersm 2
{ ret; }";

#[test]
fn a_buffer_of_arguments_must_have_the_kernels_size() {
    let (function, buffer) = (Kernel::load(IDLE, "idle").function, [0u64; 3]);
    for (size, fits) in [(8usize, false), (16, true), (24, false)] {
        let extra = [1, buffer.as_ptr() as usize, 2, &raw const size as usize, 0];
        let status =
            unsafe { cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, null(), extra.as_ptr()) };
        assert_eq!(status == 0, fits, "{size} bytes");
    }
}

#[test]
fn occupancy_follows_the_launch_bounds_and_the_shared_memory() {
    let function = Kernel::load(IDLE, "idle").function;
    for (threads, bytes, expected) in [(256, 0, 2), (64, 0, 8), (64, 48 << 10, 3)] {
        let mut blocks = 0;
        unsafe {
            cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
                &mut blocks,
                function,
                threads,
                bytes,
            )
        };
        assert_eq!(blocks, expected);
    }
}

#[test]
fn another_thread_may_use_a_buffer_only_after_its_writer_has_waited() {
    unsafe { std::env::set_var("PTXSIM_STREAM_RACES", "1") };
    let buffer = Buffer::new(&[7u8]);
    let read_elsewhere =
        || std::thread::scope(|scope| scope.spawn(|| buffer.read(1)).join().unwrap());
    assert_fails(read_elsewhere(), "race between streams");
    unsafe { cuStreamSynchronize() };
    assert_eq!(read_elsewhere().unwrap(), [7]);
}

#[test]
fn calls_are_counted_whether_or_not_they_are_carried_out() {
    let mut counts = [0; 5];
    for (only_counting, expected) in [(true, 0), (false, 7)] {
        ptxsimTakeCounts(&mut counts, only_counting);
        let buffer = Buffer::new(&[7u8, 7]);
        outcome(unsafe { cuMemsetD8Async(buffer.address, 1, 1) }).unwrap();
        (0..3).for_each(|_| Kernel::load(IDLE, "idle").run(1, 1, &[&0u32, &0u64]).unwrap());
        unsafe { cuCtxSynchronize() };
        assert_eq!(buffer.read(2).unwrap()[1], expected);
        ptxsimTakeCounts(&mut counts, false);
        assert_eq!(counts, [3, 1, 2, 1, 1]);
    }
}
