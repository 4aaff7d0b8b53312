//! The driver's calls other than launches, and cuRAND's.

use crate::harness::{Buffer, assert_fails, outcome};
use ptxsim::api::{curand::*, device::*, launch::*, memory::*, stream::*};
use std::ptr::{null, null_mut};

#[test]
fn the_device_is_a_small_ampere() {
    for (attribute, expected) in [(16, 4), (75, 8), (76, 0)] {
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
    let cut_short = c".version 9.0\n.entry broken()\n{\nret;";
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
