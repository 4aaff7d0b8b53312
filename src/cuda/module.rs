//! The compiled kernels, and the check of a launch against what its kernel takes.

use std::collections::HashMap;
use std::sync::OnceLock;

use candle_core::{DType, Result, bail};

use super::args::Field;

/// The PTX of one `.cu` file.
pub(crate) struct Module {
    /// Candle caches modules by this alone, so it holds the crate's name and version.
    pub(super) name: &'static str,
    pub(super) ptx: &'static str,
    /// For each entry point, the codes of its fields.
    signatures: OnceLock<HashMap<&'static str, String>>,
    constants: OnceLock<HashMap<&'static str, usize>>,
}

macro_rules! module {
    ($file:literal) => {
        $crate::cuda::Module::new(
            concat!(env!("CARGO_PKG_NAME"), "-", env!("CARGO_PKG_VERSION"), "/", $file),
            include_str!(concat!(env!("OUT_DIR"), "/", $file, ".ptx")),
        )
    };
}
pub(crate) use module;

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub(super) module: &'static Module,
    pub(super) name: &'static str,
    pub(super) dtype: DType,
}

impl Kernel {
    /// The name in the PTX of one form of the kernel.
    pub(super) fn entry(self, form: &str) -> String {
        format!("{}{form}_{}", self.name, self.dtype.as_str())
    }

    /// The `CONSTANT` of one form. There is none if the kernel was not compiled for this GPU.
    pub fn constant(self, form: &str, name: &str) -> Option<usize> {
        let Module { constants, ptx, .. } = self.module;
        let constants = constants.get_or_init(|| ptx.lines().filter_map(constant).collect());
        constants.get(&*format!("{}_{name}", self.entry(form))).copied()
    }
}

impl Module {
    pub const fn new(name: &'static str, ptx: &'static str) -> Self {
        Self { name, ptx, signatures: OnceLock::new(), constants: OnceLock::new() }
    }

    pub fn kernel(&'static self, name: &'static str, dtype: DType) -> Kernel {
        Kernel { module: self, name, dtype }
    }

    /// Fails unless `fields` are as many as the entry point takes, and each of its type.
    pub(super) fn check(&self, entry: &str, fields: &[Field]) -> Result<()> {
        let signatures =
            self.signatures.get_or_init(|| self.ptx.lines().filter_map(signature).collect());
        let Some(codes) = signatures.get(entry) else {
            bail!("{} has no kernel {entry}", self.name)
        };
        if fields.len() != codes.len() {
            bail!("{entry} got {} arguments, expected {}", fields.len(), codes.len())
        }
        for (position, (field, code)) in fields.iter().zip(codes.chars()).enumerate() {
            if !field.fits(code) {
                bail!(
                    "argument {position} of {entry} is {field:?}, expected the type {code:?} of signature.cuh"
                )
            }
        }
        Ok(())
    }
}

/// Reads a line such as `.global .align 1 .b8 NAME_signature[2] = {35, 115};`.
fn signature(line: &str) -> Option<(&str, String)> {
    let (declaration, rest) = line.split_once("_signature[")?;
    let bytes = rest.split(['{', '}']).nth(1)?.split(',');
    let codes = bytes.map(|byte| byte.trim().parse::<u8>().ok().map(char::from));
    Some((declaration.rsplit(' ').next()?, codes.collect::<Option<_>>()?))
}

/// Reads a line such as `.global .align 4 .u32 NAME = 16;`.
fn constant(line: &str) -> Option<(&str, usize)> {
    let (name, value) = line.split_once(".global .align 4 .u32 ")?.1.split_once(" = ")?;
    Some((name, value.trim_end().strip_suffix(';')?.parse().ok()?))
}
