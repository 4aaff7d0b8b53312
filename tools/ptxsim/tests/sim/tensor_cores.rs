//! `mma`, `ldmatrix` and `cp.async`. The crate's kernels and the simulator could share a misreading of their
//! layouts, so the proof is a product that Triton compiles.

use crate::gemm::{encode, integers};
use crate::harness::{Buffer, Kernel, Outcome, assert_fails, outcome};
use ptxsim::api::cublas::{R_16BF, R_16F};
use ptxsim::api::launch::cuFuncSetAttribute;
use std::ffi::CString;
use std::process::{Command, Stdio};

const SIDE: usize = 64;
const DEPTH: usize = 160;

/// The bytes of shared memory, and the PTX.
fn compile(dtype: &str, transposes: [bool; 2]) -> (u32, String) {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/triton-python"))
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/triton_product.py"), dtype])
        .args(transposes.map(|flag| u8::from(flag).to_string()))
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "Triton failed");
    let (shared_bytes, ptx) = str::from_utf8(&output.stdout).unwrap().split_once('\n').unwrap();
    (shared_bytes.parse().unwrap(), ptx.to_owned())
}

fn run(
    shared_bytes: u32,
    ptx: &str,
    data_type: u32,
    operands: &[Vec<f64>; 2],
) -> Outcome<Vec<f32>> {
    let kernel = Kernel { shared_bytes, ..Kernel::load(&CString::new(ptx).unwrap(), "product") };
    outcome(unsafe { cuFuncSetAttribute(kernel.function, 8, shared_bytes as i32) })?;
    let [a, b] = operands.each_ref().map(|values| Buffer::new(&encode(data_type, values)));
    let c = Buffer::<f32>::unwritten(SIDE * SIDE);
    // Triton adds two pointers to scratch memory, which this kernel does not use.
    kernel.run(1, 128, &[&a, &b, &c, &0u64, &0u64])?;
    c.read(SIDE * SIDE)
}

#[test]
fn tritons_product_is_right_and_a_missing_wait_shows() {
    let operands @ [a, b] = &[1, 2].map(|seed| integers(SIDE * DEPTH, seed));
    for (dtype, data_type, transposes) in [
        ("fp16", R_16F, [false, false]),
        ("bf16", R_16BF, [false, true]),
        ("bf16", R_16BF, [true, false]),
    ] {
        let (shared_bytes, ptx) = compile(dtype, transposes);
        for instruction in ["mma.sync.aligned.m16n8k16", "ldmatrix.sync", "cp.async.cg"] {
            assert!(ptx.contains(instruction), "Triton did not use {instruction}");
        }
        assert_eq!(ptx.contains(".trans."), transposes != [false, true]);
        let term = |row, column, at| {
            let left = a[if transposes[0] { at * SIDE + row } else { row * DEPTH + at }];
            left * b[if transposes[1] { column * DEPTH + at } else { at * SIDE + column }]
        };
        let sum =
            |place| (0..DEPTH).map(|at| term(place / SIDE, place % SIDE, at)).sum::<f64>() as f32;
        let expected: Vec<f32> = (0..SIDE * SIDE).map(sum).collect();
        assert_eq!(run(shared_bytes, &ptx, data_type, operands).unwrap(), expected);

        let without = |start: &str| {
            let kept: Vec<_> = ptx.lines().filter(|line| !line.trim().starts_with(start)).collect();
            run(shared_bytes, &kept.join("\n"), data_type, operands)
        };
        assert_fails(without("cp.async.wait_group"), "unwritten memory");
        assert!(without("bar.sync").is_err());
    }
}
