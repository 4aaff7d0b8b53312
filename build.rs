//! Tells the crate whether it is being optimised.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Forced inlining without optimisation gives the SIMD kernels stack frames of megabytes.
    println!("cargo::rustc-check-cfg=cfg(optimized)");
    if env::var("OPT_LEVEL").is_ok_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimized");
    }
}
