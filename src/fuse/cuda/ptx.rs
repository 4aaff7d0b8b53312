//! Writes the instructions of one PTX kernel: registers, parameters, memory, arithmetic and sums over a team.

use std::fmt::Write;

use candle_core::DType;

use super::form::WARP;
use crate::fuse::graph::Op;

/// The functions that kernels call, and the header of a module for this GPU.
const FUNCTIONS: &str = include_str!(concat!(env!("OUT_DIR"), "/fused_functions.ptx"));
pub(super) const ENTRY: &str = "fused";

/// The name of a register, or a literal.
pub(super) type Register = String;

/// One 8-byte field of a kernel's arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Parameter {
    Source(usize),
    Result(usize),
    SourceStride {
        source: usize,
        axis: usize,
    },
    ResultStride {
        result: usize,
        axis: usize,
    },
    AxisLen(usize),
    Pieces,
    PieceLen,
    PieceCount,
    Width,
    RowLen,
    /// A constant is no part of the text, so formulas that differ only there share a module.
    Number(Op),
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// In the compute type.
    Value,
    Predicate,
    Half,
    Word,
    Address,
}

pub(super) struct Ptx {
    is_double: bool,
    body: String,
    /// Of each kind.
    register_counts: [usize; 5],
    labels: usize,
    parameters: Vec<Parameter>,
}

/// `emit!(ptx, "add.u32 {a}, {b}, 1")`
macro_rules! emit {
    ($ptx:expr, $($text:tt)+) => {{
        let text = format!($($text)+);
        $ptx.instruction(&text)
    }};
}
/// `define!(ptx, Word, "add.u32", "{b}, 1")` is a new register with that result.
macro_rules! define {
    ($ptx:expr, $kind:ident, $opcode:literal, $($operands:tt)+) => {{
        let (opcode, operands) = (format!($opcode), format!($($operands)+));
        let register = $ptx.register($crate::fuse::cuda::ptx::Kind::$kind);
        $ptx.instruction(&format!("{opcode} {register}, {operands}"));
        register
    }};
}
pub(super) use {define, emit};

const PREFIXES: [&str; 5] = ["%v", "%p", "%h", "%w", "%a"];

impl Ptx {
    pub fn new(is_double: bool) -> Self {
        Self {
            is_double,
            body: String::new(),
            register_counts: [0; 5],
            labels: 0,
            parameters: Vec::new(),
        }
    }

    /// The suffix of the compute type.
    pub fn float(&self) -> &'static str {
        if self.is_double { "f64" } else { "f32" }
    }

    /// The module, and the parameters in the order in which its kernel takes them.
    pub fn finish(self, threads: usize) -> (String, Vec<Parameter>) {
        let mut text = format!(
            "{FUNCTIONS}\n.visible .entry {ENTRY}(\n\t.param .align 8 .b8 fields[{}]\n)\n.maxntid {threads}, 1, 1\n{{\n",
            8 * self.parameters.len()
        );
        let types = [self.float(), "pred", "b16", "b32", "b64"];
        for ((kind, prefix), count) in types.into_iter().zip(PREFIXES).zip(self.register_counts) {
            let _ = writeln!(text, "\t.reg .{kind} {prefix}<{}>;", count + 1);
        }
        let _ = writeln!(
            text,
            "\t.shared .align 8 .b8 exchange[{}];\n{}\tret;\n}}",
            8 * threads,
            self.body
        );
        (text, self.parameters)
    }

    pub fn instruction(&mut self, text: &str) {
        let _ = writeln!(self.body, "\t{text};");
    }

    pub fn register(&mut self, kind: Kind) -> Register {
        self.register_counts[kind as usize] += 1;
        format!("{}{}", PREFIXES[kind as usize], self.register_counts[kind as usize])
    }

    /// Places a new label here.
    pub fn label(&mut self) -> String {
        self.labels += 1;
        let label = format!("$L__loop{}", self.labels);
        let _ = writeln!(self.body, "{label}:");
        label
    }

    pub fn parameter_count(&self) -> usize {
        self.parameters.len()
    }

    /// A word or an f32 is the lower half of its field.
    pub fn parameter(&mut self, kind: Kind, parameter: Parameter) -> Register {
        if !self.parameters.contains(&parameter) {
            self.parameters.push(parameter);
        }
        let offset = 8 * self.parameters.iter().take_while(|&&other| other != parameter).count();
        let suffix = match kind {
            Kind::Value => self.float(),
            Kind::Word => "u32",
            _ => "u64",
        };
        let register = self.register(kind);
        emit!(self, "ld.param.{suffix} {register}, [fields+{offset}]");
        register
    }

    pub fn literal(&self, value: f64) -> Register {
        match self.is_double {
            true => format!("0d{:016X}", value.to_bits()),
            false => format!("0f{:08X}", (value as f32).to_bits()),
        }
    }

    /// A register that starts with this value.
    pub fn variable(&mut self, value: f64) -> Register {
        let (float, value) = (self.float(), self.literal(value));
        define!(self, Value, "mov.{float}", "{value}")
    }

    /// One elementwise step. With an explicit rounding, no product is contracted into a sum, so a step has the
    /// same bits wherever it is computed again.
    pub fn step(&mut self, op: Op, operands: &[&str]) -> Register {
        let (float, all) = (self.float(), operands.join(", "));
        let (zero, one) = (self.literal(0.0), self.literal(1.0));
        let compare = |ptx: &mut Self, relation: &str| {
            let holds = define!(ptx, Predicate, "setp.{relation}.{float}", "{all}");
            define!(ptx, Value, "selp.{float}", "{one}, {zero}, {holds}")
        };
        let choose = |ptx: &mut Self, relation: &str| {
            let wins = define!(ptx, Predicate, "setp.{relation}.{float}", "{all}");
            let is_nan = define!(ptx, Predicate, "setp.nan.{float}", "{0}, {0}", operands[0]);
            let is_first = define!(ptx, Predicate, "or.pred", "{wins}, {is_nan}");
            define!(ptx, Value, "selp.{float}", "{all}, {is_first}")
        };
        match op {
            Op::Abs => define!(self, Value, "abs.{float}", "{all}"),
            Op::Sqrt => define!(self, Value, "sqrt.rn.{float}", "{all}"),
            Op::Add => define!(self, Value, "add.rn.{float}", "{all}"),
            Op::Sub => define!(self, Value, "sub.rn.{float}", "{all}"),
            Op::Mul => define!(self, Value, "mul.rn.{float}", "{all}"),
            Op::Div => define!(self, Value, "div.rn.{float}", "{all}"),
            Op::Call(function) => {
                self.call(&format!("fused_{}_{float}", function.name()), operands, Kind::Value)
            }
            Op::Pow => self.call(&format!("fused_pow_{float}"), operands, Kind::Value),
            Op::Max => choose(self, "gt"),
            Op::Min => choose(self, "lt"),
            Op::Lt => compare(self, "lt"),
            Op::Le => compare(self, "le"),
            Op::Eq => compare(self, "eq"),
            Op::Ne => compare(self, "neu"),
            Op::Select => {
                let holds = define!(self, Predicate, "setp.neu.{float}", "{}, {zero}", operands[0]);
                define!(self, Value, "selp.{float}", "{}, {}, {holds}", operands[1], operands[2])
            }
            _ => unreachable!("{op:?} is not elementwise"),
        }
    }

    fn call(&mut self, function: &str, arguments: &[&str], returns: Kind) -> Register {
        let (float, bits) = (self.float(), if self.is_double { "b64" } else { "b32" });
        self.body.push_str("\t{\n");
        let mut names = Vec::new();
        for (position, argument) in arguments.iter().enumerate() {
            names.push(format!("param{position}"));
            emit!(self, ".param .{bits} param{position}");
            emit!(self, "st.param.{float} [param{position}+0], {argument}");
        }
        emit!(self, ".param .{bits} retval0");
        emit!(self, "call.uni (retval0), {function}, ({})", names.join(", "));
        let result = self.register(returns);
        emit!(self, "ld.param.{bits} {result}, [retval0+0]");
        self.body.push_str("\t}\n");
        result
    }

    /// `count` values from `address`, or zeros unless `is_there`.
    pub fn load(
        &mut self,
        dtype: DType,
        count: usize,
        address: &str,
        is_there: &str,
    ) -> Vec<Register> {
        let (kind, suffix, units) = self.units(dtype, count);
        let zero = if matches!(kind, Kind::Value) { self.literal(0.0) } else { "0".to_owned() };
        let loaded: Vec<Register> = (0..units).map(|_| self.register(kind)).collect();
        loaded.iter().for_each(|register| emit!(self, "mov.{suffix} {register}, {zero}"));
        for (offset, vector, list) in self.vectors(&loaded) {
            emit!(self, "@{is_there} ld.global{vector}.{suffix} {list}, [{address}+{offset}]");
        }
        let halves = match kind {
            Kind::Value => return loaded,
            Kind::Word => loaded.iter().flat_map(|word| self.halves_of(word)).collect(),
            _ => loaded,
        };
        let widened = |half: &Register| match dtype {
            DType::F16 => define!(self, Value, "cvt.f32.f16", "{half}"),
            _ => define!(self, Value, "mov.b32", "{{0, {half}}}"),
        };
        halves.iter().map(widened).collect()
    }

    /// Rounds `values` to `dtype`, and stores them if `is_there`.
    pub fn store(&mut self, dtype: DType, values: &[Register], address: &str, is_there: &str) {
        let (kind, suffix, _) = self.units(dtype, values.len());
        let rounded = |value: &Register| match dtype {
            DType::F16 => define!(self, Half, "cvt.rn.f16.f32", "{value}"),
            DType::BF16 => {
                let word = self.call("fused_bf16_bits", &[value], Kind::Word);
                define!(self, Half, "cvt.u16.u32", "{word}")
            }
            _ => value.clone(),
        };
        let mut stored: Vec<Register> = values.iter().map(rounded).collect();
        if matches!(kind, Kind::Word) {
            stored = stored
                .chunks(2)
                .map(|pair| define!(self, Word, "mov.b32", "{{{}}}", pair.join(", ")))
                .collect();
        }
        for (offset, vector, list) in self.vectors(&stored) {
            emit!(self, "@{is_there} st.global{vector}.{suffix} [{address}+{offset}], {list}");
        }
    }

    /// The registers through which so many values move: their kind, their type and their number.
    fn units(&self, dtype: DType, count: usize) -> (Kind, &'static str, usize) {
        match (dtype.size_in_bytes(), count) {
            (2, 1) => (Kind::Half, "b16", 1),
            (2, _) => (Kind::Word, "b32", count / 2),
            _ => (Kind::Value, self.float(), count),
        }
    }

    /// Registers in groups of 16 bytes, each with its offset, the modifier for its length, and its operand.
    fn vectors(&self, registers: &[Register]) -> Vec<(usize, String, String)> {
        let group = |(at, group): (usize, &[Register])| match group {
            [only] => (0, String::new(), only.clone()),
            _ => (16 * at, format!(".v{}", group.len()), format!("{{{}}}", group.join(", "))),
        };
        registers.chunks(if self.is_double { 2 } else { 4 }).enumerate().map(group).collect()
    }

    fn halves_of(&mut self, word: &str) -> [Register; 2] {
        let [low, high] = [(); 2].map(|()| self.register(Kind::Half));
        emit!(self, "mov.b32 {{{low}, {high}}}, {word}");
        [low, high]
    }

    /// Joins a value of each thread in a team of `lanes` by `op`, and gives all of them the result. Every thread of the
    /// block must get here.
    pub fn across_team(&mut self, op: Op, mut value: Register, lanes: usize) -> Register {
        for distance in (0..lanes.min(WARP).ilog2()).map(|bit| 1 << bit) {
            let other = self.shuffled(&value, distance);
            value = self.step(op, &[&value, &other]);
        }
        if lanes <= WARP {
            return value;
        }
        let float = self.float();
        let thread = define!(self, Word, "mov.u32", "%tid.x");
        let totals = define!(self, Word, "mov.u32", "exchange");
        let total_of = |ptx: &mut Self, thread: &str| {
            let warp = define!(ptx, Word, "shr.u32", "{thread}, {}", WARP.ilog2());
            define!(ptx, Word, "mad.lo.u32", "{warp}, 8, {totals}")
        };
        let in_warp = define!(self, Word, "and.b32", "{thread}, {}", WARP - 1);
        let (leads, own) =
            (define!(self, Predicate, "setp.eq.u32", "{in_warp}, 0"), total_of(self, &thread));
        emit!(self, "@{leads} st.shared.{float} [{own}+0], {value}");
        emit!(self, "bar.sync 0");
        let leader = define!(self, Word, "and.b32", "{thread}, {}", !(lanes as u32 - 1));
        let first = total_of(self, &leader);
        value = define!(self, Value, "ld.shared.{float}", "[{first}+0]");
        for warp in 1..lanes / WARP {
            let other = define!(self, Value, "ld.shared.{float}", "[{first}+{}]", 8 * warp);
            value = self.step(op, &[&value, &other]);
        }
        // The next reduction would overwrite what a slower warp has yet to read.
        emit!(self, "bar.sync 0");
        value
    }

    /// Adds up a value over the threads that have the same place in so many neighbouring `teams` of `lanes`. Every
    /// thread of the block must get here.
    pub fn sum_over_teams(&mut self, value: &str, lanes: usize, teams: usize) -> Register {
        if teams == 1 {
            return value.to_owned();
        }
        let (float, size) = (self.float(), if self.is_double { 8 } else { 4 });
        let thread = define!(self, Word, "mov.u32", "%tid.x");
        let exchange = define!(self, Word, "mov.u32", "exchange");
        let own = define!(self, Word, "mad.lo.u32", "{thread}, {size}, {exchange}");
        emit!(self, "st.shared.{float} [{own}+0], {value}");
        emit!(self, "bar.sync 0");
        let leader =
            define!(self, Word, "and.b32", "{thread}, {}", !(((teams - 1) * lanes) as u32));
        let first = define!(self, Word, "mad.lo.u32", "{leader}, {size}, {exchange}");
        let mut total = define!(self, Value, "ld.shared.{float}", "[{first}+0]");
        for team in 1..teams {
            let other =
                define!(self, Value, "ld.shared.{float}", "[{first}+{}]", size * lanes * team);
            total = self.step(Op::Add, &[&total, &other]);
        }
        emit!(self, "bar.sync 0");
        total
    }

    /// The value of the thread whose index differs in the bit `distance`.
    fn shuffled(&mut self, value: &str, distance: usize) -> Register {
        let words: Vec<Register> =
            (0..1 + usize::from(self.is_double)).map(|_| self.register(Kind::Word)).collect();
        let (bits, list) = match &words[..] {
            [only] => ("b32", only.clone()),
            _ => ("b64", format!("{{{}}}", words.join(", "))),
        };
        emit!(self, "mov.{bits} {list}, {value}");
        for word in &words {
            emit!(self, "shfl.sync.bfly.b32 {word}, {word}, {distance}, 31, -1");
        }
        define!(self, Value, "mov.{bits}", "{list}")
    }
}
