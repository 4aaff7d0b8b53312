//! Features of CUDA C++, each against the same computation on the host.

use crate::harness::{Buffer, Kernel, Source, outcome, random};
use ptxsim::api::launch::cuFuncGetParamInfo;

static LANGUAGE: Source = Source::new("language.cu");

/// Runs 64 threads on random input. `expected` takes the input and a thread's index.
#[track_caller]
fn check(name: &str, expected: impl Fn(&[u32], usize) -> u32) {
    let x: Vec<_> = random(128, 1).into_iter().map(|bits| bits as u32).collect();
    let y = Buffer::<u32>::unwritten(64);
    let kernel = Kernel { shared_bytes: 256, ..LANGUAGE.kernel(name) };
    kernel.run(1, 64, &[&Buffer::new(&x), &y]).unwrap();
    assert_eq!(y.read(64).unwrap(), Vec::from_iter((0..64).map(|t| expected(&x, t))), "{name}");
}

#[test]
fn every_instruction_is_supported() {
    LANGUAGE.assert_fully_supported();
}

#[test]
fn struct_parameters() {
    #[repr(C)]
    struct Layout {
        rank: u8,
        sizes: [i64; 16],
        strides: [i64; 16],
        shift: i16,
        data: u64,
    }
    let data = Buffer::new(&Vec::from_iter(0..60));
    let mut layout =
        Layout { rank: 3, sizes: [0; 16], strides: [0; 16], shift: -2, data: data.address + 8 };
    layout.sizes[..3].copy_from_slice(&[3, 4, 5]);
    layout.strides[..3].copy_from_slice(&[1, 3, 12]);
    let expected = Vec::from_iter((0..60).map(|i| i / 20 + i / 5 % 4 * 3 + i % 5 * 12));
    for name in ["struct_in_place", "struct_copied", "struct_passed_on", "struct_grid_constant"] {
        let (kernel, y) = (LANGUAGE.kernel(name), Buffer::<i32>::unwritten(60));
        kernel.run(1, 60, &[&y, &layout]).unwrap();
        assert_eq!(y.read(60).unwrap(), expected, "{name}");

        let (mut offset, mut size) = (0, 0);
        outcome(unsafe { cuFuncGetParamInfo(kernel.function, 1, &mut offset, &mut size) }).unwrap();
        assert_eq!((offset, size), (8, size_of::<Layout>()));
    }
}

#[test]
fn vector_loads_and_stores() {
    // No byte is 255, so an increment changes only an element's first byte.
    let x: Vec<_> = random(800, 2).into_iter().map(|bits| (bits % 255) as u8).collect();
    let shapes = [(8, &[1, 2, 4, 8, 16][..]), (16, &[2, 4, 8]), (32, &[2, 4]), (64, &[2])];
    for (bits, counts) in shapes {
        let expected = Vec::from_iter((0..800).map(|i| x[i] + u8::from(i % (bits / 8) == 0)));
        for count in counts {
            let (name, y) = (format!("u{bits}x{count}"), Buffer::<u8>::unwritten(800));
            LANGUAGE.kernel(&name).run(1, 40, &[&Buffer::new(&x), &y, &800]).unwrap();
            assert_eq!(y.read(800).unwrap(), expected, "{name}");
        }
    }
}

#[test]
fn state_spaces() {
    check("local_array", |x, t| {
        x[..=t].iter().filter(|v| **v as usize % 8 == t % 8).count() as u32
    });
    check("dynamic_shared", |x, t| x[63 - t]);
    check("tables", |x, t| [2, 3, 5, 7][x[t] as usize % 4] + [0, 1, 4, 0][t % 4]);
    check("generic_addresses", |x, t| match t % 3 {
        0 => x[t & !1].wrapping_add(x[t | 1]),
        space => x[t] + space as u32,
    });
}

#[test]
fn control_flow() {
    check("nested_calls", |x, t| {
        let digits: u32 = x[t].to_string().bytes().map(|digit| u32::from(digit - b'0')).sum();
        digits + if t % 2 == 1 { x[t].count_ones() } else { x[t] % 5 }
    });
    check("branch_table", |x, t| x[t] % 3 * 10 + 10);
    check("switch_statement", |x, t| match t % 10 {
        9 => 0,
        n => x[n * n] >> n,
    });
}

#[test]
fn shuffles_and_votes() {
    check("warp_sums", |x, t| 4 * x[t & !31..][..32].iter().map(|v| v % 1000).sum::<u32>());
    check("segmented_shuffles", |x, t| {
        x[if t % 8 >= 1 { t - 1 } else { t }] ^ x[if t % 16 < 14 { t + 2 } else { t }] ^ x[t | 3]
    });
    check("half_warps", |x, t| match t % 32 {
        ..16 => x[t ^ 1],
        _ => x[t & !15..][..16].iter().map(|v| v & 1).sum(),
    });
    check("votes", |_, t| if t < 32 { 1 } else { 2 } + 4 + 16 * 40);
}

#[test]
fn atomics() {
    let (x, totals) = (random(200, 3), Buffer::new(&[0, u64::MAX, 0, 0]));
    LANGUAGE.kernel("atomics").run(4, 50, &[&Buffer::new(&x), &totals]).unwrap();
    let sum = x.iter().fold(0u64, |sum, v| sum.wrapping_add(*v));
    let least32 = x.iter().map(|v| *v as i32).min().unwrap();
    let expected = [
        sum,
        *x.iter().min().unwrap(),
        x.iter().map(|v| *v as i64).min().unwrap() as u64,
        (least32 as u64) << 32 | sum & 0xffff_ffff,
    ];
    assert_eq!(totals.read(4).unwrap(), expected);
}

#[test]
fn three_dimensional_grids() {
    let y = Buffer::<u32>::unwritten(24 * 105);
    LANGUAGE.kernel("coordinates").run_3d([2, 3, 4], [7, 5, 3], &[&y]).unwrap();
    assert_eq!(y.read(24 * 105).unwrap(), Vec::from_iter(0..24 * 105));
}
