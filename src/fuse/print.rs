//! Shows the programs that a formula runs.

use std::fmt::{Formatter, Result};

use super::formula::Formula;
use super::graph::{Id, Op};
use super::plan::{Reuse, Signature};
use super::program::Program;

/// For f32 inputs of one shape that are all tracked. The inputs are x, the outputs y, and the reductions that
/// forward keeps for backward r.
pub(super) fn print(formula: &Formula, f: &mut Formatter) -> Result {
    let (inputs, outputs) = (formula.input_count, formula.outputs.len());
    let plan = formula.plan(Signature {
        outputs: (0..outputs).collect(),
        wide: vec![true; inputs],
        wanted: vec![true; inputs],
        reduces: true,
        wide_outputs: formula.outputs.iter().map(|&id| formula.graph.is_wide(id)).collect(),
        reuse: Reuse::ReductionsAndOutput,
    });
    let numbered =
        |prefix: &str, count: usize| Vec::from_iter((0..count).map(|at| format!("{prefix}{at}")));
    let results =
        [numbered("y", outputs), numbered("r", plan.forward.results.len() - outputs)].concat();
    let tensors = [numbered("x", inputs), numbered("dy", outputs), results.clone()].concat();
    listing("forward", &plan.forward, &tensors, &results, f)?;
    writeln!(f)?;
    listing("backward", &plan.backward(vec![true; outputs]), &tensors, &numbered("dx", inputs), f)
}

fn listing(
    title: &str,
    program: &Program,
    tensors: &[String],
    results: &[String],
    f: &mut Formatter,
) -> Result {
    let mut read = program.sources.clone();
    read.sort_unstable();
    let read: Vec<&str> = read.iter().map(|&position| &tensors[position][..]).collect();
    write!(f, "{title}({}):", read.join(", "))?;
    let (mut names, mut temporaries) = (Vec::<String>::new(), 0..);
    for (id, step) in program.graph.steps.iter().enumerate() {
        let result = program.results.iter().position(|&result| result == id);
        let name = match (step.op, result) {
            (Op::Input(at), _) => tensors[program.sources[at]].clone(),
            (Op::Constant(bits), _) => format!("{:?}", f64::from_bits(bits)),
            (Op::RowLength, _) => "row_length".to_owned(),
            (_, Some(result)) => results[result].clone(),
            (_, None) => format!("t{}", temporaries.next().unwrap_or_default()),
        };
        if !step.op.is_leaf() {
            write!(f, "\n    {name} = {}", expression(step.op, step.operands(), &names))?;
        }
        names.push(name);
    }
    for (&id, result) in
        program.results.iter().zip(results).filter(|(id, name)| names[**id] != **name)
    {
        write!(f, "\n    {result} = {}", names[id])?;
    }
    Ok(())
}

fn expression(op: Op, operands: &[Id], names: &[String]) -> String {
    let operands: Vec<&str> = operands.iter().map(|&id| &names[id][..]).collect();
    let infix = |sign: &str| operands.join(&format!(" {sign} "));
    let call = |name: &str| format!("{name}({})", operands.join(", "));
    match op {
        Op::Add => infix("+"),
        Op::Sub => infix("-"),
        Op::Mul => infix("*"),
        Op::Div => infix("/"),
        Op::Lt => infix("<"),
        Op::Le => infix("<="),
        Op::Eq => infix("=="),
        Op::Ne => infix("!="),
        Op::Max => call("maximum"),
        Op::Min => call("minimum"),
        Op::RowSum => call("row_sum"),
        Op::RowMax => call("row_max"),
        Op::Call(function) => call(&function.name()),
        other => call(&format!("{other:?}").to_lowercase()),
    }
}
