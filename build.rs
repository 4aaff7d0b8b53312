//! Compiles the CUDA kernels to PTX under the feature `cuda`.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Forced inlining without optimisation gives the SIMD kernels stack frames of megabytes.
    println!("cargo::rustc-check-cfg=cfg(optimized)");
    if env::var("OPT_LEVEL").is_ok_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimized");
    }
    // For test builds that are not about the CPU kernels, which take most of the time to compile.
    println!("cargo::rustc-check-cfg=cfg(sse2_only)");
    println!("cargo::rerun-if-env-changed=CANDLE_FUSED_SSE2_ONLY");
    if env::var("CANDLE_FUSED_SSE2_ONLY").is_ok_and(|value| value == "1") {
        println!("cargo::rustc-cfg=sse2_only");
    }
    #[cfg(feature = "cuda")]
    if let Err(message) = ptx::compile_all() {
        message.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg(feature = "cuda")]
mod ptx {
    use std::error::Error;
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::{env, fs, iter, thread};

    const SOURCES: &str = "src/cuda/kernels";
    const HEADERS: &str = "src/cuda/include";

    pub fn compile_all() -> Result<(), Box<dyn Error>> {
        for variable in ["CUDA_COMPUTE_CAP", "NVCC", "NVCC_CCBIN", "CUDA_HOME", "DOCS_RS"] {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        // Whole folders, so that new files count.
        println!("cargo::rerun-if-changed={SOURCES}");
        println!("cargo::rerun-if-changed={HEADERS}");
        let out_dir = PathBuf::from(env::var("OUT_DIR")?);
        let output = |source: &Path| {
            out_dir.join(source.file_name().unwrap_or_default()).with_extension("ptx")
        };
        // Cargo keeps this folder, and the checks of the kernels take each file in it for a current one.
        for stale in fs::read_dir(&out_dir)? {
            fs::remove_file(stale?.path())?;
        }
        let mut sources = fs::read_dir(SOURCES)?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()?;
        sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
        if env::var_os("DOCS_RS").is_some() {
            return Ok(sources.iter().try_for_each(|source| fs::write(output(source), ""))?);
        }
        let toolkit = cudaforge::CudaToolkit::detect().map_err(|error| {
            format!("the feature `cuda` needs nvcc: install the CUDA toolkit and put nvcc on PATH, or set NVCC ({error})")
        })?;
        let architecture = cudaforge::detect_compute_cap().map_err(|error| {
            format!("no GPU was found to compile for: set CUDA_COMPUTE_CAP, such as 80 for an A100 or 90 for an H100 ({error})")
        })?;
        let compile = |source: &PathBuf| {
            let mut nvcc = Command::new(&toolkit.nvcc_path);
            nvcc.args(["--ptx", "-std=c++17", "-O3", "-arch", &architecture.to_nvcc_arch(), "-o"])
                .arg(output(source))
                .args(["-I", HEADERS])
                .arg(source);
            if let Some(host_compiler) = env::var_os("NVCC_CCBIN") {
                nvcc.args(["-allow-unsupported-compiler", "-ccbin"]).arg(host_compiler);
            }
            let ran = nvcc
                .output()
                .map_err(|error| format!("cannot run {}: {error}", toolkit.nvcc_path.display()))?;
            match ran.status.success() {
                true => Ok(()),
                false => Err(format!(
                    "nvcc failed on {}:\n{}",
                    source.display(),
                    String::from_utf8_lossy(&ran.stderr)
                )),
            }
        };
        let jobs: usize = env::var("NUM_JOBS")?.parse()?;
        // Some files take far longer than others, so each worker takes the next when it is free.
        let taken = AtomicUsize::new(0);
        let next = || sources.get(taken.fetch_add(1, Ordering::Relaxed));
        thread::scope(|scope| {
            let work = || iter::from_fn(next).try_for_each(compile);
            let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("running nvcc does not panic"))
        })?;
        Ok(())
    }
}
