//! A program, with the code that each back end has made of it so far.

use std::ops::Deref;

use super::program::Program;

#[derive(Debug)]
pub(super) struct Compiled {
    program: Program,
    pub for_cpu: super::cpu::Codes,
    #[cfg(feature = "cuda")]
    pub for_cuda: super::cuda::Modules,
}

impl Compiled {
    pub fn new(program: Program) -> Self {
        Self {
            program,
            for_cpu: Default::default(),
            #[cfg(feature = "cuda")]
            for_cuda: Default::default(),
        }
    }
}

impl Deref for Compiled {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}
