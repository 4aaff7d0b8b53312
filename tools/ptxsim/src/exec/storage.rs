//! The memory that one launch can reach, and the lookup from an address to it.

use super::Shape;
use crate::memory::Region;
use crate::memory::heap::{self, Allocation};
use crate::memory::order::LastWrite;
use crate::memory::race::{History, Scope};
use crate::ptx::{Kernel, Space, Variable};
use crate::{Result, lock};
use std::sync::LazyLock;

static GLOBAL_RACE_SCOPE: LazyLock<Scope> =
    LazyLock::new(|| match std::env::var("PTXSIM_GLOBAL_RACES").as_deref() {
        Ok("0") => Scope::Nobody,
        _ => Scope::Grid,
    });

pub struct Storage<'a> {
    variables: Vec<Instance<'a>>,
    /// The allocations that the launch has touched so far.
    buffers: Vec<Buffer>,
}

struct Instance<'a> {
    variable: &'a Variable,
    size: usize,
    /// For a per-thread variable, every thread's copy end to end.
    region: Region,
    history: Option<History>,
}

struct Buffer {
    start: u64,
    allocation: Allocation,
    history: History,
}

/// The variable or allocation that an address points into.
pub struct Target<'a> {
    /// `None` for an allocation.
    pub variable: Option<&'a Variable>,
    pub start: u64,
    /// The size that one thread sees.
    pub size: usize,
    pub region: &'a mut Region,
    pub history: Option<&'a mut History>,
}

impl<'a> Storage<'a> {
    pub fn new(kernel: &'a Kernel, shape: Shape, arguments: &[&[u8]]) -> Self {
        let instantiate = |(index, variable): (usize, &'a Variable)| {
            let size = variable.size.unwrap_or(shape.dynamic_shared_bytes);
            let region = match variable.space {
                Space::Param => Region::holding(arguments[index].to_vec()),
                Space::Shared => Region::unwritten(size),
                Space::Local => Region::unwritten(size * shape.threads()),
                // Counts as written, because callees load structs whole, padding included.
                Space::Call => Region::holding(vec![0; size * shape.threads()]),
                Space::Global | Space::Const => {
                    let mut bytes = variable.initializer.clone();
                    bytes.resize(size, 0);
                    Region::holding(bytes)
                }
            };
            let history =
                (variable.space == Space::Shared).then(|| History::new(Scope::Block, size));
            Instance { variable, size, region, history }
        };
        let variables = kernel.variables.iter().enumerate().map(instantiate).collect();
        Self { variables, buffers: vec![] }
    }

    pub fn start_block(&mut self) {
        for instance in &mut self.variables {
            if matches!(instance.variable.space, Space::Shared | Space::Local) {
                instance.region.forget();
            }
        }
    }

    /// Notes which buffers this thread's stream has written.
    pub fn finish(&self) {
        let written = self.buffers.iter().filter(|buffer| buffer.history.was_written);
        written.for_each(|buffer| lock(&buffer.allocation).last_write = LastWrite::now());
    }

    pub fn distinct_bytes_read(&self) -> u64 {
        self.buffers.iter().map(|buffer| buffer.history.distinct_bytes_read).sum()
    }

    /// Equal for addresses that lead to the same target.
    #[inline(always)]
    pub fn target_key(address: u64) -> u64 {
        if heap::window(address) == 0 {
            Variable::index_at(address) as u32 as u64
        } else {
            heap::start(address)
        }
    }

    pub fn with_target<T>(&mut self, address: u64, visit: impl FnOnce(Target) -> T) -> Result<T> {
        if heap::window(address) == 0 {
            let index = Variable::index_at(address);
            let Instance { variable, size, region, history } = self
                .variables
                .get_mut(index)
                .ok_or_else(|| format!("wild pointer {address:#x}"))?;
            let (start, size, history) = (variable.address(index), *size, history.as_mut());
            return Ok(visit(Target { variable: Some(variable), start, size, region, history }));
        }
        let start = heap::start(address);
        let index = match self.buffers.iter().position(|buffer| buffer.start == start) {
            Some(index) => index,
            None => {
                let allocation = heap::find(address)?;
                let history = History::new(*GLOBAL_RACE_SCOPE, lock(&allocation).size());
                self.buffers.push(Buffer { start, allocation, history });
                self.buffers.len() - 1
            }
        };
        let Buffer { allocation, history, .. } = &mut self.buffers[index];
        let region = &mut *lock(allocation);
        let size = region.size();
        Ok(visit(Target { variable: None, start, size, region, history: Some(history) }))
    }
}
