//! A traced formula, and the checks and the shapes of a call of it.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::graph::{Graph, Id, Op};
use super::plan::{Plan, Signature};
use super::recent::Recent;
use super::space::{broadcast, size_from_end};
use crate::base::{Check, require};

pub(super) struct Formula {
    pub graph: Graph,
    pub outputs: Vec<Id>,
    pub input_count: usize,
    pub has_reductions: bool,
    plans: Recent<Signature, Plan>,
}

/// The arguments of one call.
pub(super) struct Call<'a> {
    pub check: Check,
    pub inputs: &'a [&'a Tensor],
    pub settings: &'a [f64],
    /// The shape that the only output is summed to, if it is.
    pub sum_to: Option<&'a [usize]>,
}

impl Call<'_> {
    /// That of the outputs.
    pub fn dtype(&self) -> DType {
        self.inputs[0].dtype()
    }

    pub fn device(&self) -> &Device {
        self.inputs[0].device()
    }

    pub fn require_sound(&self) -> Result<()> {
        let (check, first) = (self.check, self.inputs[0]);
        for (position, input) in self.inputs.iter().enumerate() {
            let name = format!("input {position}");
            check.float(&name, input)?;
            check.device(&name, input, first)?;
            let dtypes = [input.dtype(), first.dtype()];
            require!(
                check,
                dtypes[0] == dtypes[1]
                    || dtypes.contains(&DType::F32) && !dtypes.contains(&DType::F64),
                "{name} has dtype {} and input 0 has {}, expected the same dtype, or f32 together with f16 or bf16",
                dtypes[0].as_str(),
                dtypes[1].as_str()
            );
        }
        let shapes: Vec<&[usize]> = self.inputs.iter().map(|input| input.dims()).collect();
        match broadcast(&shapes) {
            Some(dims) => check.size("the output", &dims),
            None => bail!(
                "{}: the inputs have shapes {shapes:?}, expected ones that broadcast",
                check.0
            ),
        }
    }
}

impl Formula {
    pub fn new(traced: &Graph, outputs: &[Id], input_count: usize) -> Self {
        let (graph, outputs) =
            traced.rebuilt(outputs, &[], &mut |graph, id, operands| match traced.steps[id].op {
                Op::Input(position) => graph.input(position, true),
                op => graph.apply(op, operands),
            });
        let has_reductions = graph.steps.iter().any(|step| step.op.is_reduction());
        Self { graph, outputs, input_count, has_reductions, plans: Recent::default() }
    }

    pub fn plan(&self, signature: Signature) -> Arc<Plan> {
        self.plans.get_or_make(signature, |signature| {
            Plan::new(&self.graph, &self.outputs, signature.clone())
        })
    }

    /// The shapes that the same steps would give on tensors.
    pub fn output_shapes(&self, call: &Call) -> Result<Vec<Vec<usize>>> {
        let mut shapes: Vec<Vec<usize>> = Vec::new();
        for step in &self.graph.steps {
            let operands: Vec<&[usize]> =
                step.operands().iter().map(|&id| &shapes[id][..]).collect();
            let mut dims = match step.op {
                Op::Input(position) => call.inputs[position].dims().to_vec(),
                _ => broadcast(&operands).expect("all the inputs broadcast"),
            };
            if let Some(len) = dims.last_mut().filter(|_| step.op.is_reduction()) {
                require!(
                    call.check,
                    *len > 0
                        || step.op != Op::RowMax
                        || operands[0][..operands[0].len() - 1].contains(&0),
                    "row_max got shape {:?}, expected rows that are not empty",
                    operands[0]
                );
                *len = 1;
            }
            shapes.push(dims);
        }
        Ok(self.outputs.iter().map(|&id| shapes[id].clone()).collect())
    }

    /// Sorts the outputs into those that have the same rows. One that lacks a dimension of another would be
    /// computed many times over there, and so would its gradient.
    pub fn sharing_a_kernel(&self, shapes: &[Vec<usize>]) -> Vec<Vec<usize>> {
        let have_same_rows = |a: &[usize], b: &[usize]| {
            let mut compared = usize::from(self.has_reductions)..a.len().max(b.len());
            compared.all(|from_end| size_from_end(a, from_end) == size_from_end(b, from_end))
        };
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for (output, dims) in shapes.iter().enumerate() {
            match groups.iter_mut().find(|group| have_same_rows(&shapes[group[0]], dims)) {
                Some(group) => group.push(output),
                None => groups.push(vec![output]),
            }
        }
        groups
    }

    /// For each input, whether one of these outputs depends on it.
    pub fn inputs_of(&self, outputs: &[usize]) -> Vec<bool> {
        let outputs: Vec<Id> = outputs.iter().map(|&at| self.outputs[at]).collect();
        let mut is_read = vec![false; self.input_count];
        for (step, is_needed) in self.graph.steps.iter().zip(self.graph.needed_for(&outputs, &[])) {
            if let Op::Input(position) = step.op {
                is_read[position] = is_needed;
            }
        }
        is_read
    }
}
