//! Writes a program as a kernel: which rows a team takes, and the stages of each.

use super::form::{Form, Stream};
use super::ptx::{Kind, Parameter, Ptx, Register, define, emit};
use crate::fuse::graph::{Id, Op};
use crate::fuse::program::Program;

/// Further constants are written into the text, since a kernel's arguments have 4 KiB.
const MOST_PARAMETERS_FOR_CONSTANTS: usize = 64;

/// The module, and what its kernel takes.
pub(super) fn write(program: &Program, form: &Form) -> (String, Vec<Parameter>) {
    let mut writer = Writer {
        program,
        form,
        ptx: Ptx::new(form.is_double),
        narrow: vec![Register::new(); program.graph.steps.len()],
        sums: vec![Vec::new(); form.results.len()],
    };
    writer.piece();
    writer.ptx.finish(form.threads())
}

struct Writer<'a> {
    program: &'a Program,
    form: &'a Form,
    ptx: Ptx,
    /// The value of each narrow step, for the current row.
    narrow: Vec<Register>,
    /// For each result that is added up in registers, those of each held pack.
    sums: Vec<Vec<Vec<Register>>>,
}

/// Where a thread stands in one row.
struct Row {
    lane: Register,
    /// False past the last row. Such threads still take part in the reductions.
    exists: Register,
    /// 0 if it does not exist.
    width: Register,
    sources: Vec<Register>,
    results: Vec<Register>,
}

/// One pack of a row.
struct Pack {
    column: Register,
    exists: Register,
    /// The values of each wide step that is `computed`.
    values: Vec<Vec<Register>>,
    computed: Vec<bool>,
}

impl Writer<'_> {
    fn piece(&mut self) {
        let (form, ptx) = (self.form, &mut self.ptx);
        let (thread, block) =
            (define!(ptx, Word, "mov.u32", "%tid.x"), define!(ptx, Word, "mov.u32", "%ctaid.x"));
        let lane = define!(ptx, Word, "and.b32", "{thread}, {}", form.lanes - 1);
        let slot = define!(ptx, Word, "shr.u32", "{thread}, {}", form.lanes.ilog2());
        let turn = define!(ptx, Word, "and.b32", "{slot}, {}", form.sharers - 1);
        let in_block = define!(ptx, Word, "shr.u32", "{slot}, {}", form.sharers.ilog2());
        let piece =
            define!(ptx, Word, "mad.lo.u32", "{block}, {}, {in_block}", form.pieces_per_block());
        let count = ptx.parameter(Kind::Word, Parameter::PieceCount);
        let has_piece = define!(ptx, Predicate, "setp.lt.u32", "{piece}, {count}");
        let indices = self.indices(piece);
        self.start_sums();
        self.read_numbers();

        let ptx = &mut self.ptx;
        let piece_len = ptx.parameter(Kind::Address, Parameter::PieceLen);
        let inner_len = ptx.parameter(Kind::Address, Parameter::AxisLen(form.inner));
        let along = define!(ptx, Address, "mul.lo.u64", "{}, {piece_len}", indices[form.inner]);
        let end = define!(ptx, Address, "add.u64", "{along}, {piece_len}");
        let limit = define!(ptx, Address, "min.u64", "{end}, {inner_len}");
        let ahead = define!(ptx, Address, "cvt.u64.u32", "{turn}");
        let next_row = ptx.label();
        let mut at_row = indices.clone();
        at_row[form.inner] = define!(ptx, Address, "add.u64", "{along}, {ahead}");
        let is_within = define!(ptx, Predicate, "setp.lt.u64", "{}, {limit}", at_row[form.inner]);
        let exists = define!(ptx, Predicate, "and.pred", "{has_piece}, {is_within}");
        let row = self.row(&lane, exists, [&at_row, &indices]);
        self.stages(&row);
        emit!(self.ptx, "add.u64 {along}, {along}, {}", form.sharers);
        let has_more = define!(self.ptx, Predicate, "setp.lt.u64", "{along}, {end}");
        emit!(self.ptx, "@{has_more} bra {next_row}");

        if self.sums.iter().any(|sums| !sums.is_empty()) {
            let is_first = define!(self.ptx, Predicate, "setp.eq.u32", "{turn}, 0");
            let writes = define!(self.ptx, Predicate, "and.pred", "{has_piece}, {is_first}");
            let row = self.row(&lane, writes, [&indices, &indices]);
            self.write_sums(&row);
        }
    }

    fn write_sums(&mut self, row: &Row) {
        let form = self.form;
        for (position, pack) in self.held_packs(row).iter().enumerate() {
            for (result, stream) in
                form.results.iter().enumerate().filter(|(_, stream)| stream.adds)
            {
                let totals: Vec<Register> = self.sums[result][position]
                    .iter()
                    .map(|sum| self.ptx.sum_over_teams(sum, form.lanes, form.sharers))
                    .collect();
                let address = self.address(&row.results[result], stream, pack);
                self.ptx.store(stream.dtype, &totals, &address, &pack.exists);
            }
        }
    }

    /// A piece's place along each axis. The inner one counts pieces.
    fn indices(&mut self, mut rest: Register) -> Vec<Register> {
        let (form, ptx) = (self.form, &mut self.ptx);
        let mut indices = Vec::new();
        for axis in (0..form.axes.len()).rev() {
            let mut index = "0".to_owned();
            if form.axes[axis] && form.axes[..axis].contains(&true) {
                let len =
                    if axis == form.inner { Parameter::Pieces } else { Parameter::AxisLen(axis) };
                let len = ptx.parameter(Kind::Word, len);
                index = define!(ptx, Word, "rem.u32", "{rest}, {len}");
                rest = define!(ptx, Word, "div.u32", "{rest}, {len}");
            } else if form.axes[axis] {
                index = rest.clone();
            }
            let word = define!(ptx, Word, "mov.u32", "{index}");
            indices.insert(0, define!(ptx, Address, "cvt.u64.u32", "{word}"));
        }
        indices
    }

    fn start_sums(&mut self) {
        let Form { held, pack, results, .. } = self.form;
        for (sums, _) in self.sums.iter_mut().zip(results).filter(|(_, result)| result.adds) {
            for _ in 0..held.unwrap_or(0) {
                sums.push((0..*pack).map(|_| self.ptx.variable(0.0)).collect());
            }
        }
    }

    fn read_numbers(&mut self) {
        for (id, step) in self.program.graph.steps.iter().enumerate() {
            let is_crowded = self.ptx.parameter_count() >= MOST_PARAMETERS_FOR_CONSTANTS;
            self.narrow[id] = match (step.op, self.program.graph.value_of(id)) {
                (_, Some(value)) if is_crowded || value == 0.0 || value.abs() == 1.0 => {
                    self.ptx.variable(value)
                }
                (Op::Constant(_) | Op::Setting(_) | Op::RowLength, _) => {
                    self.ptx.parameter(Kind::Value, Parameter::Number(step.op))
                }
                _ => continue,
            };
        }
    }

    /// A result that is added up follows the second list of indices.
    fn row(&mut self, lane: &str, exists: Register, indices: [&[Register]; 2]) -> Row {
        let (form, ptx) = (self.form, &mut self.ptx);
        let (len, most) = (
            ptx.parameter(Kind::Address, Parameter::RowLen),
            ptx.parameter(Kind::Address, Parameter::Width),
        );
        let before =
            define!(ptx, Address, "mul.lo.u64", "{}, {most}", indices[0][form.axes.len() - 1]);
        let left = define!(ptx, Address, "sub.u64", "{len}, {before}");
        let width = define!(ptx, Address, "min.u64", "{left}, {most}");
        let width = define!(ptx, Word, "cvt.u32.u64", "{width}");
        let width = define!(ptx, Word, "selp.u32", "{width}, 0, {exists}");
        let mut start = |stream: &Stream,
                         pointer: Parameter,
                         stride: &dyn Fn(usize) -> Parameter| {
            let pointer = ptx.parameter(Kind::Address, pointer);
            let mut address = define!(ptx, Address, "cvta.to.global.u64", "{pointer}");
            for axis in (0..form.axes.len()).filter(|&axis| form.axes[axis] && stream.moves[axis]) {
                let (bytes, index) = (
                    ptx.parameter(Kind::Address, stride(axis)),
                    &indices[usize::from(stream.adds)][axis],
                );
                address = define!(ptx, Address, "mad.lo.u64", "{index}, {bytes}, {address}");
            }
            address
        };
        let (mut sources, mut results) = (Vec::new(), Vec::new());
        for (source, stream) in form.sources.iter().enumerate() {
            sources.push(start(stream, Parameter::Source(source), &|axis| {
                Parameter::SourceStride { source, axis }
            }));
        }
        for (result, stream) in form.results.iter().enumerate() {
            results.push(start(stream, Parameter::Result(result), &|axis| {
                Parameter::ResultStride { result, axis }
            }));
        }
        Row { lane: lane.to_owned(), exists, width, sources, results }
    }

    fn held_packs(&mut self, row: &Row) -> Vec<Pack> {
        let Form { held, lanes, pack, .. } = *self.form;
        let at = |position: usize| {
            let column = define!(
                self.ptx,
                Word,
                "mad.lo.u32",
                "{}, {pack}, {}",
                row.lane,
                position * lanes * pack
            );
            self.pack(row, column)
        };
        (0..held.unwrap_or(0)).map(at).collect()
    }

    fn pack(&mut self, row: &Row, column: Register) -> Pack {
        let exists = define!(self.ptx, Predicate, "setp.lt.u32", "{column}, {}", row.width);
        let steps = self.narrow.len();
        Pack { column, exists, values: vec![Vec::new(); steps], computed: vec![false; steps] }
    }

    fn address(&mut self, start: &str, stream: &Stream, pack: &Pack) -> Register {
        define!(
            self.ptx,
            Address,
            "mad.wide.u32",
            "{}, {}, {start}",
            pack.column,
            stream.dtype.size_in_bytes()
        )
    }

    fn stages(&mut self, row: &Row) {
        let (program, form) = (self.program, self.form);
        for (id, step) in program.graph.steps.iter().enumerate().filter(|(_, step)| !step.is_wide) {
            if let Op::Input(at) = step.op {
                self.narrow[id] = self
                    .ptx
                    .load(form.sources[at].dtype, 1, &row.sources[at], &row.exists)
                    .remove(0);
            }
        }
        let is_first = define!(self.ptx, Predicate, "setp.eq.u32", "{}, 0", row.lane);
        let leads = define!(self.ptx, Predicate, "and.pred", "{is_first}, {}", row.exists);
        let mut held = self.held_packs(row);
        for stage in 0..program.stage_count() {
            for id in program.narrow_steps(stage) {
                let step = program.graph.steps[id];
                let operands: Vec<&str> =
                    step.operands().iter().map(|&id| &self.narrow[id][..]).collect();
                self.narrow[id] = self.ptx.step(step.op, &operands);
            }
            for (at, id) in program.results_of(stage).filter(|&(at, _)| !form.results[at].is_wide) {
                self.ptx.store(
                    form.results[at].dtype,
                    &self.narrow[id..=id],
                    &row.results[at],
                    &leads,
                );
            }

            let reductions = program.reductions(stage);
            for &id in &reductions {
                self.narrow[id] = self.ptx.variable(joining(program, id).1);
            }
            for (position, pack) in held.iter_mut().enumerate() {
                self.along(row, stage, pack, Some(position));
            }
            if form.held.is_none() {
                self.in_a_loop(row, stage);
            }
            for id in reductions {
                self.narrow[id] = self.ptx.across_team(
                    joining(program, id).0,
                    self.narrow[id].clone(),
                    form.lanes,
                );
            }
        }
    }

    fn in_a_loop(&mut self, row: &Row, stage: usize) {
        let Form { lanes, pack, .. } = *self.form;
        let column = define!(self.ptx, Word, "mul.lo.u32", "{}, {pack}", row.lane);
        let next_pack = self.ptx.label();
        let mut current = self.pack(row, column.clone());
        self.along(row, stage, &mut current, None);
        emit!(self.ptx, "add.u32 {column}, {column}, {}", lanes * pack);
        // All threads go round as often, as the calls that they make together require.
        let first =
            define!(self.ptx, Word, "and.b32", "{column}, {}", !((lanes * pack) as u32 - 1));
        let has_more = define!(self.ptx, Predicate, "setp.lt.u32", "{first}, {}", row.width);
        emit!(self.ptx, "@{has_more} bra {next_pack}");
    }

    /// The wide work of a stage for one pack, which may be a held one.
    fn along(&mut self, row: &Row, stage: usize, pack: &mut Pack, held: Option<usize>) {
        let (program, form, float) = (self.program, self.form, self.ptx.float());
        for id in program.reductions(stage) {
            let (op, terms) = (
                joining(program, id).0,
                self.values(row, program.graph.steps[id].operands()[0], pack),
            );
            let joined = terms
                .into_iter()
                .reduce(|a, b| self.ptx.step(op, &[&a, &b]))
                .expect("a pack has values");
            let total = self.ptx.step(op, &[&self.narrow[id], &joined]);
            emit!(self.ptx, "selp.{float} {0}, {total}, {0}, {1}", self.narrow[id], pack.exists);
        }
        for (at, id) in program.results_of(stage).filter(|&(at, _)| form.results[at].is_wide) {
            let (stream, mut values) = (&form.results[at], self.values(row, id, pack));
            if let Some(position) = held.filter(|_| stream.adds) {
                for (sum, value) in self.sums[at][position].iter().zip(&values) {
                    emit!(self.ptx, "@{} add.rn.{float} {sum}, {sum}, {value}", pack.exists);
                }
                continue;
            }
            let address = self.address(&row.results[at], stream, pack);
            if stream.adds {
                let sums = self.ptx.load(stream.dtype, form.pack, &address, &pack.exists);
                values = sums
                    .iter()
                    .zip(&values)
                    .map(|(sum, value)| self.ptx.step(Op::Add, &[sum, value]))
                    .collect();
            }
            self.ptx.store(stream.dtype, &values, &address, &pack.exists);
        }
    }

    /// The values of a step in a pack. They are computed if they have not been.
    fn values(&mut self, row: &Row, root: Id, pack: &mut Pack) -> Vec<Register> {
        let (graph, form) = (&self.program.graph, self.form);
        for id in self.program.wide_steps_for(root, &mut pack.computed) {
            let step = graph.steps[id];
            if let Op::Input(at) = step.op {
                let address = self.address(&row.sources[at], &form.sources[at], pack);
                pack.values[id] =
                    self.ptx.load(form.sources[at].dtype, form.pack, &address, &pack.exists);
                continue;
            }
            for element in 0..form.pack {
                let operand =
                    |&id: &Id| pack.values[id].get(element).unwrap_or(&self.narrow[id]).as_str();
                let operands: Vec<&str> = step.operands().iter().map(operand).collect();
                let value = self.ptx.step(step.op, &operands);
                pack.values[id].push(value);
            }
        }
        if graph.is_wide(root) {
            pack.values[root].clone()
        } else {
            vec![self.narrow[root].clone(); form.pack]
        }
    }
}

/// What joins two terms of a reduction, and the value that it starts from.
fn joining(program: &Program, reduction: Id) -> (Op, f64) {
    match program.graph.steps[reduction].op {
        Op::RowMax => (Op::Max, f64::NEG_INFINITY),
        _ => (Op::Add, 0.0),
    }
}
