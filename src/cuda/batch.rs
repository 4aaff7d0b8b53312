//! One launch for many tensors, on the skeleton of batch.cuh.

use candle_core::Result;

use super::args::Field;
use super::module::Kernel;
use super::{Args, Gpu, Grid, args};

// These agree with the header.
const CHUNK: usize = 8192;
const THREADS: usize = 256;

/// How many chunks so many elements make. A block takes one at a time.
pub(crate) fn chunk_count(len: usize) -> usize {
    len.div_ceil(CHUNK)
}

/// Calls of kernels on separate tensors, in no order.
#[derive(Default)]
pub(crate) struct Batch<'a> {
    tables: Vec<Table>,
    /// These borrow the arrays until after the launch.
    held: Vec<Args<'a>>,
}

/// The calls of one kernel, a row each.
struct Table {
    kernel: Kernel,
    rows: usize,
    chunks: usize,
    words: Vec<i64>,
}

impl<'a> Batch<'a> {
    /// Adds a call on `len` elements, of which there are some.
    pub fn push(&mut self, kernel: Kernel, len: usize, args: Args<'a>) -> Result<()> {
        let is_same = |table: &Table| table.kernel.entry("") == kernel.entry("");
        let at = self.tables.iter().position(is_same).unwrap_or_else(|| {
            self.tables.push(Table { kernel, rows: 0, chunks: 0, words: Vec::new() });
            self.tables.len() - 1
        });
        let table = &mut self.tables[at];
        let header = [table.chunks, len, args.aligned.into()].map(|n| Field::Integer(n as i64));
        let row = [&header[..], &args.fields].concat();
        kernel.module.check(&kernel.entry("_row"), &row)?;
        table.words.extend(row.iter().map(|field| field.word() as i64));
        (table.rows, table.chunks) = (table.rows + 1, table.chunks + chunk_count(len));
        self.held.push(args);
        Ok(())
    }
}

impl Gpu {
    /// Makes one launch for each kernel and dtype. What can run out of memory comes before the first.
    pub fn over_batch(&self, batch: Batch) -> Result<()> {
        let uploads = batch.tables.iter().map(|table| self.upload(&table.words));
        for (table, rows) in batch.tables.iter().zip(uploads.collect::<Result<Vec<_>>>()?) {
            // Chunks are small, so the hardware balances them best if each has a block.
            let blocks = table.chunks.min(1 << 20);
            let geometry = [table.rows, table.chunks];
            self.launch(
                table.kernel,
                "",
                Grid::new(blocks, THREADS),
                &geometry,
                args![self; &rows],
            )?;
        }
        Ok(())
    }
}
