//! Translates a program into the interpreter's instructions.

use super::machine::{Instruction, Opcode};
use crate::fuse::graph::{Elementary, Id, Op};
use crate::fuse::program::Program;

/// What an operand of the instructions holds, for a block of rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// A tile of one number.
    Number(Op),
    /// One tile of a wide step, for later instructions.
    Temporary,
    /// All values of a wide step, for a later stage.
    Kept,
    /// The value of a narrow step for each row.
    PerRow,
    /// The values of this narrow place, repeated along their rows.
    Spread(usize),
    /// The terms of a reduction, whose results go to the narrow place `into`.
    Terms {
        into: usize,
        is_max: bool,
    },
    Source(usize),
    Result(usize),
}

/// Instructions that run along the rows of a block, or if narrow, once for each row.
#[derive(Clone, Debug, Default)]
pub(super) struct Pass {
    pub is_wide: bool,
    pub instructions: Vec<Instruction>,
    /// For the end of a row, whose spare lanes must not count. They store the terms of each reduction.
    pub for_part_of_a_tile: Vec<Instruction>,
    /// The operands that have other values for each tile.
    pub moving: Vec<usize>,
    /// Those of them that are written to tensors.
    pub results: Vec<usize>,
    pub spreads: Vec<Spread>,
    pub reductions: Vec<Reduction>,
}

/// The values of the narrow place `from`, to be repeated along their rows in `place`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spread {
    pub place: usize,
    pub from: usize,
    /// If not, the instructions read it only as a number.
    pub fills_tiles: bool,
}

/// The terms in `place`, whose results go to the narrow place `into`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reduction {
    pub place: usize,
    pub into: usize,
    pub is_max: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowKind {
    Flat,
    Usual,
    /// Each stage computes again what it needs of the earlier ones.
    TooLongToKeep,
}

#[derive(Debug)]
pub(in crate::fuse) struct Code {
    pub(super) roles: Vec<Role>,
    pub(super) passes: Vec<Pass>,
}

/// An instruction, or the point at which a step is stored if a later one turns out to read it from memory.
enum Line {
    Do(Instruction),
    MayStore(Id),
}

struct Translation<'a> {
    program: &'a Program,
    roles: Vec<Role>,
    /// For each step, its place if it has one.
    homes: Vec<Option<usize>>,
    /// For each step, the latest pass that has computed it.
    passes_of: Vec<Option<usize>>,
    passes: Vec<(bool, Vec<Line>)>,
    /// The step whose value is in the registers.
    held: Option<Id>,
    is_flat: bool,
}

impl Code {
    /// `wide_results` says for each result whether its tensor is wide. The step may be narrow all the same.
    pub(super) fn new(program: &Program, wide_results: &[bool], kind: RowKind) -> Self {
        let is_flat = kind == RowKind::Flat;
        let steps = program.graph.steps.len();
        let mut translation = Translation {
            program,
            roles: Vec::new(),
            homes: vec![None; steps],
            passes_of: vec![None; steps],
            passes: Vec::new(),
            held: None,
            is_flat,
        };
        let mut computed = vec![false; steps];
        for stage in 0..program.stage_count() {
            // The first result comes last, since it is the one that may overwrite a source.
            let results = |is_wide: bool| {
                program.results_of(stage).rev().filter(move |&(at, _)| wide_results[at] == is_wide)
            };
            translation.begin_pass(false);
            program.narrow_steps(stage).into_iter().for_each(|id| translation.compute(id));
            for (position, id) in results(false) {
                translation.write(id, Opcode::Store, Role::Result(position));
            }

            translation.begin_pass(true);
            if kind == RowKind::TooLongToKeep {
                computed.fill(false);
            }
            let mut writes = Vec::new();
            for id in program.reductions(stage) {
                let (step, into) = (program.graph.steps[id], translation.home(id));
                let is_max = step.op == Op::RowMax;
                let opcode = match (is_flat, is_max) {
                    (true, _) => Opcode::Store,
                    (false, true) => Opcode::MaxInto,
                    (false, false) => Opcode::SumInto,
                };
                writes.push((step.operands()[0], opcode, Role::Terms { into, is_max }));
            }
            writes.extend(results(true).map(|(at, id)| (id, Opcode::Store, Role::Result(at))));
            for (id, opcode, role) in writes {
                for step in program.wide_steps_for(id, &mut computed) {
                    if translation.as_scaled(step).is_none() {
                        translation.compute(step);
                    }
                }
                translation.write(id, opcode, role);
            }
        }
        translation.finish()
    }

    /// Whether nothing reads `source` once `result` has been written, so that they may share their memory.
    pub(super) fn may_overwrite(&self, source: usize, result: usize) -> bool {
        let uses = |instruction: &&Instruction, role: Role| {
            let operands = [instruction.a, instruction.b].map(|at| self.roles.get(at as usize));
            operands.contains(&Some(&role))
        };
        let all = self.passes.iter().flat_map(|pass| &pass.instructions);
        let mut later = all.skip_while(|instruction| !uses(instruction, Role::Result(result)));
        !later.any(|instruction| uses(&instruction, Role::Source(source)))
    }
}

impl Translation<'_> {
    fn begin_pass(&mut self, is_wide: bool) {
        self.passes.push((is_wide, Vec::new()));
        self.held = None;
    }

    fn push(&mut self, line: Line) {
        self.passes.last_mut().expect("a pass has begun").1.push(line);
    }

    fn place(&mut self, role: Role) -> usize {
        self.roles.push(role);
        self.roles.len() - 1
    }

    fn home(&mut self, id: Id) -> usize {
        let step = self.program.graph.steps[id];
        let role = match step.op {
            Op::Input(position) => Role::Source(position),
            op if op.is_leaf() => Role::Number(op),
            _ if step.is_wide => Role::Temporary,
            _ => Role::PerRow,
        };
        let place = self.homes[id].unwrap_or_else(|| self.place(role));
        self.homes[id] = Some(place);
        place
    }

    /// The place from which this pass reads a step.
    fn operand(&mut self, id: Id) -> usize {
        let (home, pass) = (self.home(id), self.passes.len() - 1);
        match self.roles[home] {
            Role::Number(_) => {}
            Role::Temporary if self.passes_of[id] != Some(pass) => self.roles[home] = Role::Kept,
            _ if self.passes[pass].0 && !self.program.graph.is_wide(id) => {
                let known = self.roles.iter().position(|&role| role == Role::Spread(home));
                return known.unwrap_or_else(|| self.place(Role::Spread(home)));
            }
            _ => {}
        }
        home
    }

    fn emit(&mut self, opcode: Opcode, operands: &[Id]) {
        let places: Vec<usize> = operands.iter().map(|&id| self.operand(id)).collect();
        self.push(Line::Do(Instruction::new(opcode, &places)));
    }

    fn hold(&mut self, id: Id) {
        if self.as_scaled(id).is_some() {
            self.compute(id);
        } else if self.held != Some(id) {
            self.emit(Opcode::Load, &[id]);
            self.held = Some(id);
        }
    }

    /// Whether all tiles of this pass have one value of a step.
    fn is_number(&self, id: Id) -> bool {
        let (step, is_wide_pass) =
            (self.program.graph.steps[id], self.passes[self.passes.len() - 1].0);
        let is_uniform = step.op.is_leaf() && !matches!(step.op, Op::Input(_));
        is_uniform || is_wide_pass && !step.is_wide && !self.is_flat
    }

    /// The two factors, if this step is a source times a number, and this pass has not computed it. Such a step waits
    /// until it is needed, since a sum or a product can then take it without its being stored.
    fn as_scaled(&self, id: Id) -> Option<[Id; 2]> {
        let graph = &self.program.graph;
        let (Op::Mul, &[a, b]) = (graph.steps[id].op, graph.steps[id].operands()) else {
            return None;
        };
        let is_scaled = |[source, number]: &[Id; 2]| {
            graph.is_wide(*source) && graph.steps[*source].op.is_leaf() && self.is_number(*number)
        };
        [[a, b], [b, a]]
            .into_iter()
            .find(is_scaled)
            .filter(|_| self.passes_of[id] != Some(self.passes.len() - 1))
    }

    fn write(&mut self, id: Id, opcode: Opcode, role: Role) {
        self.hold(id);
        let place = self.place(role);
        self.push(Line::Do(Instruction::new(opcode, &[place])));
    }

    fn compute(&mut self, id: Id) {
        let step = self.program.graph.steps[id];
        if let (Op::Add | Op::Mul, &[a, b]) = (step.op, step.operands()) {
            let [first, second] = self.in_order(a, b);
            if let Some(factors) = self.as_scaled(second).filter(|_| first != second) {
                self.hold(first);
                self.emit(
                    if step.op == Op::Add { Opcode::AddScaled } else { Opcode::MulScaled },
                    &factors,
                );
                return self.finish_step(id);
            }
        }
        for &operand in step.operands() {
            if self.as_scaled(operand).is_some() {
                self.compute(operand);
            }
        }
        let held = self.held;
        let (in_registers, opcode, others) = match (step.op, step.operands()) {
            (_, []) => return,
            (Op::Abs, &[x]) => (x, Opcode::Abs, vec![]),
            (Op::Sqrt, &[x]) => (x, Opcode::Sqrt, vec![]),
            (Op::Call(function), &[x]) => {
                self.hold(x);
                let opcode = match function {
                    Elementary::Exp => Opcode::Exp,
                    Elementary::Tanh => Opcode::Tanh,
                    Elementary::Sigmoid => Opcode::Sigmoid,
                    Elementary::Erf => Opcode::Erf,
                    _ => Opcode::Call,
                };
                self.push(Line::Do(Instruction { function, ..Instruction::new(opcode, &[]) }));
                return self.finish_step(id);
            }
            (Op::Mul, &[a, b]) if a == b => (a, Opcode::Square, vec![]),
            (Op::Pow, &[a, b]) => (a, Opcode::Pow, vec![b]),
            (op, &[a, b]) => {
                let [first, second] = self.in_order(a, b);
                (first, opcode_for(op, first != a, self.is_number(second)), vec![second])
            }
            (_, &[condition, yes, no]) if held == Some(yes) => {
                (yes, Opcode::KeepIf, vec![condition, no])
            }
            (_, &[condition, yes, no]) if held == Some(no) => {
                (no, Opcode::KeepUnless, vec![condition, yes])
            }
            (_, &[condition, yes, no]) => (condition, Opcode::Choose, vec![yes, no]),
            (op, _) => unreachable!("{op:?} is not an instruction"),
        };
        self.hold(in_registers);
        self.emit(opcode, &others);
        self.finish_step(id);
    }

    /// The operand that is best had in the registers, and the other.
    fn in_order(&self, a: Id, b: Id) -> [Id; 2] {
        let prefers_b = self.held == Some(b) || self.held != Some(a) && self.is_number(a);
        if prefers_b { [b, a] } else { [a, b] }
    }

    fn finish_step(&mut self, id: Id) {
        (self.held, self.passes_of[id]) = (Some(id), Some(self.passes.len() - 1));
        self.push(Line::MayStore(id));
    }

    fn finish(self) -> Code {
        let Self { roles, homes, passes, is_flat, .. } = self;
        let mut finished = Vec::new();
        for (is_wide, lines) in passes.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            let mut pass = Pass { is_wide, ..Pass::default() };
            for line in lines {
                let instruction = match line {
                    Line::Do(instruction) => instruction,
                    Line::MayStore(id) => match homes[id] {
                        Some(home) => Instruction::new(Opcode::Store, &[home]),
                        None => continue,
                    },
                };
                let (a_is_number, b_is_number) = match instruction.opcode {
                    Opcode::AddNumber
                    | Opcode::SubNumber
                    | Opcode::SubFromNumber
                    | Opcode::MulNumber => (true, false),
                    Opcode::AddScaled | Opcode::MulScaled => (false, true),
                    _ => (false, false),
                };
                for (place, as_number) in
                    [(instruction.a, a_is_number), (instruction.b, b_is_number)]
                {
                    if place != Instruction::NONE {
                        pass.note(place as usize, roles[place as usize], is_flat, as_number);
                    }
                }
                pass.append(instruction);
            }
            finished.push(pass);
        }
        Code { roles, passes: finished }
    }
}

impl Role {
    /// Whether all tiles of a pass share the place's one tile.
    pub fn is_fixed(self, is_flat: bool) -> bool {
        match self {
            Self::Number(_) | Self::Temporary => true,
            Self::Spread(_) | Self::Terms { .. } => !is_flat,
            _ => false,
        }
    }
}

impl Pass {
    /// Lists an operand among those that the worker prepares.
    fn note(&mut self, place: usize, role: Role, is_flat: bool, as_number: bool) {
        if !role.is_fixed(is_flat) && !self.moving.contains(&place) {
            self.moving.push(place);
        }
        match (role, self.spreads.iter_mut().find(|spread| spread.place == place)) {
            (_, Some(spread)) => spread.fills_tiles |= !as_number,
            (Role::Spread(from), None) => {
                self.spreads.push(Spread { place, from, fills_tiles: !as_number })
            }
            (Role::Terms { into, is_max }, None) => {
                self.reductions.push(Reduction { place, into, is_max })
            }
            (Role::Result(_), None) => self.results.push(place),
            _ => {}
        }
    }

    /// Joins a product and a sum into one instruction, which rounds as the two would.
    fn append(&mut self, instruction: Instruction) {
        let joined = match (self.instructions.last().map(|last| last.opcode), instruction.opcode) {
            (Some(Opcode::Mul), Opcode::Add) => Opcode::MulAdd,
            (Some(Opcode::MulNumber), Opcode::Add) => Opcode::MulNumberAdd,
            (Some(Opcode::MulNumber), Opcode::AddNumber) => Opcode::MulNumberAddNumber,
            _ => return self.instructions.push(instruction),
        };
        let last = self.instructions.len() - 1;
        self.instructions[last] =
            Instruction { opcode: joined, b: instruction.a, ..self.instructions[last] };
    }
}

/// The instruction for a step of two operands. The first is in the registers, unless they are swapped.
fn opcode_for(op: Op, is_swapped: bool, other_is_number: bool) -> Opcode {
    match (op, is_swapped, other_is_number) {
        (Op::Add, _, false) => Opcode::Add,
        (Op::Add, _, true) => Opcode::AddNumber,
        (Op::Sub, false, false) => Opcode::Sub,
        (Op::Sub, false, true) => Opcode::SubNumber,
        (Op::Sub, true, false) => Opcode::SubFrom,
        (Op::Sub, true, true) => Opcode::SubFromNumber,
        (Op::Mul, _, false) => Opcode::Mul,
        (Op::Mul, _, true) => Opcode::MulNumber,
        (Op::Div, false, _) => Opcode::Div,
        (Op::Div, true, _) => Opcode::DivInto,
        (Op::Max, ..) => Opcode::Max,
        (Op::Min, ..) => Opcode::Min,
        (Op::Lt, false, _) => Opcode::Lt,
        (Op::Lt, true, _) => Opcode::Gt,
        (Op::Le, false, _) => Opcode::Le,
        (Op::Le, true, _) => Opcode::Ge,
        (Op::Eq, ..) => Opcode::Eq,
        (Op::Ne, ..) => Opcode::Ne,
        _ => unreachable!("{op:?} does not have two operands"),
    }
}
