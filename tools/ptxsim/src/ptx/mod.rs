//! From PTX text to a [`Kernel`]. What is not understood becomes [`Op::Unsupported`], which fails a
//! launch only if a thread reaches it.

mod builder;
mod decode;
mod kernel;
mod module;
mod registers;
mod syntax;
mod variable;

pub use kernel::{Collective, Instruction, Kernel, Op, Place, Shuffle, Special, Vote};
pub use module::Module;
pub use variable::{Space, Variable};

/// Lists what the simulator could not run in any kernel of `ptx`, as `kernel: instruction`.
pub fn unsupported_instructions(ptx: &str) -> Vec<String> {
    let module = Module::load(ptx);
    let mut found = vec![];
    for name in module.kernel_names() {
        match module.kernel(name) {
            Ok(kernel) => found.extend(
                (kernel.code.iter())
                    .filter(|instruction| matches!(instruction.op, Op::Unsupported))
                    .map(|instruction| format!("{name}: {instruction}")),
            ),
            Err(error) => found.push(error),
        }
    }
    found.sort();
    found
}
