//! Rotary embeddings: each pair (a, b) of a head's values turns by its position's angle.
//!
//! ```text
//! y  = (a cos - b sin,  b cos + a sin)         dx = dy turned by the opposite angle
//! dcos = Σ (dy_a a + dy_b b)                   dsin = Σ (dy_b a - dy_a b)
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{D, Result, Tensor};

use crate::autograd::{self, Operator};
use crate::base::{Check, Operand, require};
use crate::cpu::pool;
use crate::primitives::widened;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// `[batch, heads, time, dim]`; value i pairs with value i + dim / 2.
    Halves,
    /// `[batch, heads, time, dim]`; neighbours pair up.
    Interleaved,
    /// `[batch, time, heads, dim]`, paired like `Halves`.
    TimeMajor,
}

struct Rope {
    name: &'static str,
    form: Form,
    x: Operand,
    /// Both tables have the same shape: `[time, dim / 2]` or `[batch, time, dim / 2]`.
    cos: Operand,
    sin: Operand,
    batch: usize,
    heads: usize,
    time: usize,
    dim: usize,
}

pub(crate) fn rope(form: Form, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let check = Check(match form {
        Form::Halves => "rope",
        Form::Interleaved => "rope_i",
        Form::TimeMajor => "rope_thd",
    });
    check.float("input", x)?;
    require!(
        check,
        x.rank() == 4 && x.dims()[3].is_multiple_of(2),
        "input has shape {:?}, expected rank 4 with an even last dimension",
        x.dims()
    );
    let (batch, heads, time, dim) = x.dims4()?;
    let (heads, time) = if form == Form::TimeMajor { (time, heads) } else { (heads, time) };
    let per_sample = cos.rank() == 3 || sin.rank() == 3;
    let table = |name: &str, table: &Tensor| {
        check.parameter(name, table, x)?;
        let fits = match *table.dims() {
            [rows, pairs] => rows >= time && pairs == dim / 2,
            [samples, rows, pairs] => samples == batch && rows >= time && pairs == dim / 2,
            _ => false,
        };
        require!(
            check,
            fits,
            "{name} has shape {:?}, expected [{time} or more, {1}] or [{batch}, {time} or more, {1}]",
            table.dims(),
            dim / 2
        );
        // Candle cannot backpropagate through a narrow to nothing.
        let table =
            if x.elem_count() == 0 { table.clone() } else { table.narrow(D::Minus2, 0, time)? };
        if per_sample && table.rank() == 2 { table.broadcast_left(batch) } else { Ok(table) }
    };
    let (cos, sin) = (Operand::new(&table("cos", cos)?), Operand::new(&table("sin", sin)?));
    autograd::apply(Rope {
        name: check.0,
        form,
        x: Operand::new(x),
        cos,
        sin,
        batch,
        heads,
        time,
        dim,
    })
}

impl Rope {
    /// How many consecutive rows of x share one time step.
    fn rows_per_step(&self) -> usize {
        if self.form == Form::TimeMajor { self.heads } else { 1 }
    }

    fn trains_tables(&self) -> bool {
        self.cos.is_wanted() || self.sin.is_wanted()
    }
}

impl Operator for Rope {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x, &self.cos, &self.sin]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.save_if(self.trains_tables());
        self.cos.save_if(self.x.is_wanted());
        self.sin.save_if(self.x.is_wanted());
    }

    fn working_memory(&self) -> usize {
        let (rows, size) = (self.batch * self.heads * self.time, self.x.wide_size());
        let tables =
            self.cos.elem_count() * size * if self.form == Form::Interleaved { 10 } else { 3 };
        let heads = 8 * pool::threads_for(rows, self.x.elem_count()) * self.dim * size;
        // Each row of a table lists the rows that use it, and gets two sums in f64 for each pair.
        let sums = 16 * rows + self.cos.elem_count() * (48 + 512 / self.dim);
        tables + heads + if self.trains_tables() { sums } else { 0 }
    }

    fn compose(&self) -> Result<Tensor> {
        let (b, first, second, _) = self.x.dims4()?;
        let pairs = self.dim / 2;
        let (split, pair_dim) = match self.form {
            Form::Interleaved => ((b, first, second, pairs, 2), 4),
            _ => ((b, first, second, 2, pairs), 3),
        };
        let x = widened(&self.x)?.reshape(split)?;
        let table = |table: &Tensor| {
            let table = widened(table)?.reshape(((), self.time, pairs))?;
            table.unsqueeze(if self.form == Form::TimeMajor { 2 } else { 1 })?.unsqueeze(pair_dim)
        };
        let (a, b) = (x.narrow(pair_dim, 0, 1)?, x.narrow(pair_dim, 1, 1)?);
        let partner = Tensor::cat(&[b.neg()?, a], pair_dim)?;
        let y =
            (x.broadcast_mul(&table(&self.cos)?)? + partner.broadcast_mul(&table(&self.sin)?)?)?;
        y.reshape(self.x.shape())?.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        let kernel = match self.form {
            Form::Halves => candle_nn::rotary_emb::rope,
            Form::Interleaved => candle_nn::rotary_emb::rope_i,
            Form::TimeMajor => candle_nn::rotary_emb::rope_thd,
        };
        kernel(&self.x.contiguous()?, &self.cos.contiguous()?, &self.sin.contiguous()?).map(Some)
    }
}
