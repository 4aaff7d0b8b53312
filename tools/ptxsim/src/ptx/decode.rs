//! Turns the text of one instruction into an [`Op`] and its operands.

use super::builder::Builder;
use super::kernel::Register;
use super::syntax::{parenthesised, parse_number, split_list};
use super::{Collective, Op, Place, Shuffle, Space, Vote};
use crate::alu;
use crate::memory::race::Access;
use crate::number::Type;

type Operand = &'static str;

impl Builder<'_> {
    /// Emits the instruction, or gives `None` if any part of it is not understood.
    pub fn decode(&mut self, mut text: &'static str) -> Option<()> {
        if let Some(guarded) = text.strip_prefix('@') {
            let (predicate, rest) = guarded.split_once(char::is_whitespace)?;
            let register = self.register(predicate.trim_start_matches('!'))?;
            (self.guard, text) = (Some((register, !predicate.starts_with('!'))), rest.trim_start());
        }
        // Inline assembly may leave out the space, as in `mov.b32{low, high}, x`.
        let opcode_end = text.find([' ', '\t', '\n', '{', '(', '[']).unwrap_or(text.len());
        let (opcode, operands) = text.split_at(opcode_end);
        let words: Vec<_> = opcode.split('.').collect();
        let operands = split_list(operands);

        // Each arm says how many of the leading operands are outputs.
        let (op, output_count, operands) = match (&words[..], &operands[..]) {
            (["ld" | "ldu" | "st" | "atom" | "red", ..], _) => {
                return self.decode_memory(&words, &operands);
            }
            (["mma" | "ldmatrix" | "cp", ..], _) => return self.decode_ampere(&words, &operands),
            (["call", ..], _) => return self.decode_call(&operands),
            (["addc" | "subc" | "madc", ..] | [.., "cc", _], _) => {
                return self.decode_carry(opcode, &operands);
            }
            (["ret", ..], []) => (self.return_op(), 0, &[][..]),
            (["exit"], []) => (Op::Exit, 0, &[][..]),
            (["trap"], []) => (Op::Trap("trap"), 0, &[][..]),
            (["bra", ..], [label]) => (Op::Branch(self.label(label)?), 0, &[][..]),
            (["brx", "idx", ..], [_, table]) => {
                (Op::Switch(self.branch_table(table)?), 0, &operands[..1])
            }
            (["bar" | "barrier", "sync"] | ["barrier", "sync", "aligned"], ["0"]) => {
                (Op::Barrier(None), 0, &[][..])
            }
            (["bar" | "barrier", "red", vote, ..], &[output, "0", input]) => {
                (Op::Barrier(Some(parse_vote(vote)?)), 1, &[output, input][..])
            }
            (["bar", "warp", "sync"], all @ [_]) => (Op::Collective(Collective::Sync), 0, all),
            (["shfl", "sync", mode, "b32"], all @ [_, _, _, _, _]) => {
                (Op::Collective(Collective::Shuffle(parse_shuffle(mode)?)), 1, all)
            }
            (["vote", "sync", vote, _], all @ [_, _, _]) => {
                (Op::Collective(Collective::Vote(parse_vote(vote)?)), 1, all)
            }
            (["redux", "sync", rest @ ..], all @ [_, _, _]) => {
                (Op::Collective(Collective::Reduce(alu::decode(&rest.join("."))?)), 1, all)
            }
            (["activemask", "b32"], all @ [_]) => (Op::ActiveMask, 1, all),
            (["mov", ty], all @ [_, parts]) if parts.contains(',') => {
                (Op::Pack(part_bits(ty, parts)?), 1, all)
            }
            (["mov", ty], all @ [parts, _]) if parts.contains(',') => {
                (Op::Unpack(part_bits(ty, parts)?), 1, all)
            }
            (_, all @ [output, ..]) if !output.contains('|') => {
                (Op::Compute(alu::decode(opcode)?), 1, all)
            }
            _ => return None,
        };
        let outputs = self.registers(&operands[..output_count])?;
        let mut inputs = self.registers(&operands[output_count..])?;
        if matches!(op, Op::Compute(_)) {
            inputs.resize(4, self.register("0")?);
        }
        self.emit(op, outputs, inputs);
        Some(())
    }

    /// Flattens vectors `{a, b}` and pairs `a|b`.
    fn registers(&mut self, operands: &[Operand]) -> Option<Vec<Register>> {
        let names =
            operands.iter().flat_map(|list| list.trim_matches(['{', '}']).split([',', '|']));
        let resolve = |name: Operand| match name.trim().strip_prefix('!') {
            None => self.register(name.trim()),
            Some(predicate) => {
                let (input, negated) = (self.register(predicate)?, self.new_register());
                self.emit(Op::Compute(alu::decode("not.pred")?), vec![negated], vec![input; 4]);
                Some(negated)
            }
        };
        names.map(resolve).collect()
    }

    /// The parts of `[base+offset]`.
    fn address(&mut self, operand: Operand) -> Option<(Register, u64)> {
        let address = operand.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = address.split_once('+').unwrap_or((address, "0"));
        Some((self.register(base.trim())?, parse_number(offset.trim())?))
    }

    /// The instructions that feed and drive the tensor cores of sm_80.
    fn decode_ampere(&mut self, words: &[&str], operands: &[Operand]) -> Option<()> {
        self.module.target.filter(|&target| target >= 80)?;
        let is_shared = |space: &str| Space::parse(space) == Some(Space::Shared);
        let (op, outputs, inputs) = match (words, operands) {
            (
                &[
                    "mma",
                    "sync",
                    "aligned",
                    "m16n8k16",
                    "row",
                    "col",
                    "f32",
                    a @ ("f16" | "bf16"),
                    b,
                    "f32",
                ],
                &[d, ref sources @ ..],
            ) if a == b => {
                let (outputs, inputs) = (self.registers(&[d])?, self.registers(sources)?);
                let fits = (outputs.len(), inputs.len()) == (4, 10);
                (Op::MultiplyMatrices(Type::parse(a).filter(|_| fits)?), outputs, inputs)
            }
            (
                &["ldmatrix", "sync", "aligned", "m8n8", count, ref rest @ .., space, "b16"],
                &[d, address],
            ) if is_shared(space) && matches!(rest, [] | ["trans"]) => {
                let (outputs, (base, offset)) = (self.registers(&[d])?, self.address(address)?);
                let op = Op::LoadMatrices { offset, transposed: !rest.is_empty() };
                ((count == format!("x{}", outputs.len())).then_some(op)?, outputs, vec![base])
            }
            (
                &["cp", "async", "ca" | "cg", space, "global", ..],
                &[to, from, width, ref filled @ ..],
            ) if is_shared(space) && filled.len() < 2 => {
                let ((to, to_offset), (from, from_offset)) =
                    (self.address(to)?, self.address(from)?);
                let inputs = vec![to, from, self.register(filled.first().unwrap_or(&width))?];
                let width =
                    parse_number(width).filter(|width| matches!(width, 4 | 8 | 16))? as usize;
                (Op::StartCopy { offsets: [to_offset, from_offset], width }, vec![], inputs)
            }
            (["cp", "async", "commit_group"], []) => (Op::CommitCopies, vec![], vec![]),
            (["cp", "async", "wait_group"], [count]) => {
                (Op::AwaitCopies(count.parse().ok()?), vec![], vec![])
            }
            (["cp", "async", "wait_all"], []) => {
                self.emit(Op::CommitCopies, vec![], vec![]);
                (Op::AwaitCopies(0), vec![], vec![])
            }
            _ => return None,
        };
        self.emit(op, outputs, inputs);
        Some(())
    }

    fn decode_memory(&mut self, words: &[&str], operands: &[Operand]) -> Option<()> {
        let (access, output_count) = match words[0] {
            "ld" | "ldu" => (Access::Read, 1),
            "st" => (Access::Write, 0),
            name => (Access::Atomic, usize::from(name == "atom")),
        };
        let (outputs, rest) = operands.split_at_checked(output_count)?;
        let (address, values) = rest.split_first()?;
        let (base, offset) = self.address(address)?;

        let ty = Type::parse(words.last()?)?;
        let update = if access == Access::Atomic {
            let is_arithmetic = |word: &&str| {
                Space::parse(word).is_none() && !["relaxed", "cta", "gpu", "sys"].contains(word)
            };
            let opcode: Vec<_> = words[1..].iter().copied().filter(is_arithmetic).collect();
            Some(alu::decode(&opcode.join("."))?)
        } else {
            None
        };
        let space = words.iter().find_map(|word| Space::parse(word));
        let place = Place { access, space, offset, ty, update };

        let outputs = self.registers(outputs)?;
        let mut inputs = vec![base];
        inputs.extend(self.registers(values)?);
        let count = match access {
            Access::Read => outputs.len(),
            Access::Write => inputs.len() - 1,
            Access::Atomic => 1,
        };
        count.is_power_of_two().then(|| self.emit(Op::Memory(place), outputs, inputs))
    }

    fn decode_call(&mut self, operands: &[Operand]) -> Option<()> {
        let (lists, targets): (Vec<_>, Vec<_>) =
            operands.iter().partition(|operand| operand.starts_with('('));
        let actuals: Vec<_> =
            lists.into_iter().flat_map(|list: Operand| split_list(parenthesised(list).0)).collect();
        match targets[..] {
            ["__assertfail"] => {
                self.emit(Op::Trap("assertion failed"), vec![], vec![]);
                Some(())
            }
            [name] => self.inline(name, &actuals),
            _ => None,
        }
    }

    fn decode_carry(&mut self, opcode: &str, operands: &[Operand]) -> Option<()> {
        let (zero, flag) = (self.register("0")?, self.carry_flag());
        let (output, inputs) = operands.split_first()?;
        let sets_flag = opcode.contains(".cc.");
        let outputs =
            vec![self.register(output)?, if sets_flag { flag } else { self.register("_")? }];
        let mut inputs = self.registers(inputs)?;
        inputs.resize(3, zero);
        inputs.push(if opcode.split('.').next()?.ends_with('c') { flag } else { zero });
        self.emit(Op::ComputeWithCarry(alu::decode_with_carry(opcode)?), outputs, inputs);
        Some(())
    }
}

fn part_bits(whole: &str, parts: &str) -> Option<usize> {
    Some(Type::parse(whole)?.bytes() * 8 / parts.split(',').count())
}

fn parse_shuffle(mode: &str) -> Option<Shuffle> {
    Some(match mode {
        "up" => Shuffle::Up,
        "down" => Shuffle::Down,
        "bfly" => Shuffle::Butterfly,
        "idx" => Shuffle::Index,
        _ => return None,
    })
}

fn parse_vote(mode: &str) -> Option<Vote> {
    Some(match mode {
        "all" | "and" => Vote::All,
        "any" | "or" => Vote::Any,
        "uni" => Vote::Uniform,
        "ballot" | "popc" => Vote::Ballot,
        _ => return None,
    })
}
