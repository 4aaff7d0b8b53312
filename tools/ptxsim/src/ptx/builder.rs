//! Walks a kernel's statements: resolves names through nested scopes, and inlines calls.

use super::kernel::Register;
use super::syntax::{Statement, parse_function, parse_number, split_list};
use super::{Instruction, Kernel, Module, Op, Space, Special, Variable, registers};
use crate::Result;
use std::collections::HashMap;

type Name = &'static str;

#[derive(Default)]
struct Scope {
    /// Registers, and the registers that hold variables' addresses.
    registers: HashMap<Name, Register>,
    /// `%r` for `.reg .b32 %r<9>`. The members get their registers on first use.
    register_families: Vec<Name>,
    labels: HashMap<Name, usize>,
    branch_tables: HashMap<Name, &'static str>,
}

pub struct Builder<'a> {
    pub module: &'a Module,
    kernel: Kernel,
    /// The scopes of the function being walked, innermost last.
    scopes: Vec<Scope>,
    /// Constants, special values and static variables, which all inlined calls have in common.
    common: HashMap<Name, Register>,
    /// The functions being inlined, each with the label that its `ret` goes to.
    calls: Vec<(Name, usize)>,
    location: Option<(Name, Name)>,
    /// The instruction being decoded.
    text: &'static str,
    pub guard: Option<(Register, bool)>,
}

pub fn build_kernel(module: &Module, name: Name, text: &'static str) -> Result<Kernel> {
    let function = parse_function(text)?;
    let mut builder = Builder {
        module,
        kernel: Kernel {
            name,
            max_threads: extents(function.directives, ".maxntid").map(|axes| axes.iter().product()),
            min_blocks: extents(function.directives, ".minnctapersm").map(|axes| axes[0]),
            required_block: extents(function.directives, ".reqntid"),
            ..Kernel::default()
        },
        scopes: vec![],
        common: HashMap::new(),
        calls: vec![],
        location: None,
        text: "",
        guard: None,
    };
    for declaration in function.parameters {
        let parameter = Variable::parse(declaration)
            .ok_or_else(|| format!("{name}: unsupported parameter `{declaration}`"))?;
        builder.add_static(parameter);
    }
    builder.walk(&function.body);
    (builder.text, builder.guard) = ("ret", None);
    builder.emit(Op::Exit, vec![], vec![]);
    registers::compact(&mut builder.kernel);
    Ok(builder.kernel)
}

/// Reads the one to three numbers after `directive`.
fn extents(directives: &str, directive: &str) -> Option<[u32; 3]> {
    let list = directives.split_once(directive)?.1.split(['.', '\n']).next()?;
    let mut numbers = list.split(',').filter_map(|number| number.trim().parse().ok());
    Some(std::array::from_fn(|_| numbers.next().unwrap_or(1)))
}

impl Builder<'_> {
    fn walk(&mut self, block: &[Statement]) {
        // Labels come first, because a branch may go forward.
        let mut scope = Scope::default();
        for statement in block {
            match *statement {
                Statement::Label(name) => drop(scope.labels.insert(name, self.new_label())),
                Statement::BranchTable(name, list) => drop(scope.branch_tables.insert(name, list)),
                _ => {}
            }
        }
        self.scopes.push(scope);
        for statement in block {
            match *statement {
                Statement::Block(ref inner) => self.walk(inner),
                Statement::Label(name) => {
                    let label = self.innermost().labels[name];
                    self.place_label(label);
                }
                Statement::BranchTable(..) => {}
                Statement::Location(words) => {
                    let mut words = words.split_whitespace();
                    let file = words.next().and_then(|number| self.module.files.get(number));
                    self.location = file.copied().zip(words.next());
                }
                Statement::Directive(text) => self.declare(text),
                Statement::Instruction(text) => {
                    (self.text, self.guard) = (text, None);
                    if self.decode(text).is_none() {
                        self.emit(Op::Unsupported, vec![], vec![]);
                    }
                }
            }
        }
        self.scopes.pop();
    }

    /// A declaration that is not understood declares nothing, which makes its users unsupported.
    fn declare(&mut self, text: &'static str) {
        if let Some(list) = text.strip_prefix(".reg") {
            let words = list.split([' ', '\t', '\n', ',']);
            for name in words.filter(|word| !word.is_empty() && !word.starts_with('.')) {
                if let Some((family, _)) = name.split_once('<') {
                    self.innermost().register_families.push(family);
                } else {
                    let register = self.new_register();
                    self.innermost().registers.insert(name, register);
                }
            }
        } else if let Some(mut variable) = Variable::parse(text) {
            if variable.space == Space::Param {
                variable.space = Space::Call;
            }
            if variable.space.is_per_thread() {
                let (name, address) = (variable.name, self.add_variable(variable));
                self.innermost().registers.insert(name, address);
            } else {
                self.add_static(variable);
            }
        }
    }

    fn add_variable(&mut self, variable: Variable) -> Register {
        let address = variable.address(self.kernel.variables.len());
        self.kernel.variables.push(variable);
        self.new_constant(address)
    }

    fn add_static(&mut self, variable: Variable) -> Register {
        // All `extern __shared__` arrays are the same memory.
        let key = if variable.size.is_some() { variable.name } else { "dynamic shared memory" };
        let address = self.common.get(key).copied().unwrap_or_else(|| self.add_variable(variable));
        self.common.insert(key, address);
        address
    }

    fn innermost(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("statements are inside a block")
    }

    pub fn new_register(&mut self) -> Register {
        self.kernel.register_count += 1;
        self.kernel.register_count - 1
    }

    fn new_constant(&mut self, value: u64) -> Register {
        let register = self.new_register();
        self.kernel.constants.push((register, value));
        register
    }

    /// The register behind any scalar operand.
    pub fn register(&mut self, name: Name) -> Option<Register> {
        let family = name.trim_end_matches(|character: char| character.is_ascii_digit());
        for scope in self.scopes.iter_mut().rev() {
            if let Some(&register) = scope.registers.get(name) {
                return Some(register);
            }
            if scope.register_families.contains(&family) {
                scope.registers.insert(name, self.kernel.register_count);
                return Some(self.new_register());
            }
        }
        if let Some(&register) = self.common.get(name) {
            return Some(register);
        }
        let register = if let Some(value) = parse_number(name) {
            self.new_constant(value)
        } else if let Some(special) = Special::parse(name) {
            let register = self.new_register();
            self.kernel.specials.push((register, special));
            register
        } else if name == "WARP_SZ" {
            self.new_constant(crate::WARP_SIZE as u64)
        } else if name == "_" {
            self.new_register()
        } else {
            self.add_static(Variable::parse(self.module.variables.get(name)?)?)
        };
        self.common.insert(name, register);
        Some(register)
    }

    /// The flag that `add.cc` sets and `addc` reads.
    pub fn carry_flag(&mut self) -> Register {
        let flag = self.common.get("carry flag").copied().unwrap_or_else(|| self.new_register());
        self.common.insert("carry flag", flag);
        flag
    }

    fn new_label(&mut self) -> usize {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    fn place_label(&mut self, label: usize) {
        self.kernel.labels[label] = self.kernel.code.len();
    }

    pub fn label(&self, name: &str) -> Option<usize> {
        self.scopes.iter().rev().find_map(|scope| scope.labels.get(name).copied())
    }

    pub fn branch_table(&self, name: &str) -> Option<Vec<usize>> {
        let list = self.scopes.iter().rev().find_map(|scope| scope.branch_tables.get(name))?;
        split_list(list).into_iter().map(|target| self.label(target)).collect()
    }

    /// What `ret` does here.
    pub fn return_op(&self) -> Op {
        self.calls.last().map_or(Op::Exit, |&(_, label)| Op::Branch(label))
    }

    pub fn emit(&mut self, op: Op, outputs: Vec<Register>, inputs: Vec<Register>) {
        let Self { guard, text, location, .. } = *self;
        self.kernel.code.push(Instruction { op, guard, outputs, inputs, text, location });
    }

    /// Inlining spares the executor a call stack, and lets lanes reconverge by position alone.
    /// `actuals` names the caller's variables for the results, then those for the arguments.
    pub fn inline(&mut self, name: Name, actuals: &[Name]) -> Option<()> {
        if self.calls.iter().any(|&(active, _)| active == name) {
            return None; // Recursion cannot be inlined.
        }
        let function = parse_function(self.module.functions.get(name)?).ok()?;
        let formals = [function.results, function.parameters].concat();
        if formals.len() != actuals.len() {
            return None;
        }
        let mut scope = Scope::default();
        for (formal, actual) in formals.into_iter().zip(actuals) {
            scope.registers.insert(Variable::declared_name(formal)?, self.register(actual)?);
        }
        let end = self.new_label();
        if let Some((predicate, wanted)) = self.guard {
            self.guard = Some((predicate, !wanted));
            self.emit(Op::Branch(end), vec![], vec![]);
        }
        let caller = (std::mem::replace(&mut self.scopes, vec![scope]), self.location);
        self.calls.push((name, end));
        self.walk(&function.body);
        self.calls.pop();
        (self.scopes, self.location) = caller;
        self.place_label(end);
        Some(())
    }
}
