//! The traffic log.

use crate::harness::{Buffer, Source};
use ptxsim::api::ptxsimTakeLaunches;

static TRAFFIC: Source = Source::new("traffic.cu");

fn take_log() -> String {
    let mut log = vec![0; unsafe { ptxsimTakeLaunches(std::ptr::null_mut(), 0) }];
    assert_eq!(unsafe { ptxsimTakeLaunches(log.as_mut_ptr().cast(), log.len()) }, log.len());
    String::from_utf8(log).unwrap()
}

#[test]
fn launches_and_downloads_are_counted() {
    let (x, y) = (Buffer::new(&[1f32; 1024]), Buffer::<f32>::unwritten(128));
    take_log();
    for stride in [1, 8, 0] {
        TRAFFIC.kernel("gather").run(2, 64, &[&x, &y, &stride]).unwrap();
    }
    TRAFFIC.kernel("reread").run(1, 32, &[&x, &y]).unwrap();
    y.read(5).unwrap();
    let expected = [
        "gather 512 512 512 32 2 2",
        "gather 512 512 512 144 2 2",
        "gather 512 512 4 20 2 2",
        "reread 640 128 512 24 1 1",
        "memcpy_dtoh 20 0 0 0 0 0",
    ];
    assert_eq!(take_log().lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_log_starts_when_asked_is_private_and_drains_only_if_it_fits() {
    let x = Buffer::new(&[0u8; 4]);
    unsafe { ptxsim::api::stream::cuStreamSynchronize() };
    let test = || {
        x.read(1).unwrap();
        assert_eq!(take_log(), "");
        x.read(2).unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| x.read(3))));
        let mut small = [0; 23];
        assert_eq!(unsafe { ptxsimTakeLaunches(small.as_mut_ptr(), small.len()) }, 24);
        assert_eq!(small, [0; 23]);
        assert_eq!(take_log(), "memcpy_dtoh 2 0 0 0 0 0\n");
        assert_eq!(take_log(), "");
    };
    // A fresh thread, since the test runner may reuse one whose log has started.
    std::thread::scope(|scope| scope.spawn(test).join().unwrap());
}
