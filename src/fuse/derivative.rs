//! Extends a graph with the steps that compute its gradients, in reverse mode.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::graph::{Elementary, Graph, Id, Op};

/// Where a branch was taken: where `condition` is not 0, or with `holds` false, where it is.
#[derive(Clone, Copy, PartialEq)]
struct Guard {
    condition: Id,
    holds: bool,
}

/// One term of a step's gradient: `wide · narrow` where the guard holds, and exactly 0 elsewhere.
///
/// The guard is applied last, so that no infinite slope further down can turn that 0 into NaN. The
/// factors stay apart, so that those which a whole row shares are multiplied once for the row.
#[derive(Clone, Copy)]
struct Term {
    wide: Id,
    narrow: Id,
    guard: Option<Guard>,
}

/// The gradient of each of `inputs`, given that of each output as a pair of steps. It is a wide step only for
/// a wide input. Sums over other dimensions than the last are left to the caller.
pub(super) fn gradients(graph: &mut Graph, outputs: &[(Id, Id)], inputs: &[Id]) -> Vec<Id> {
    let mut leads_to_input = vec![false; graph.steps.len()];
    for (id, step) in graph.steps.iter().enumerate() {
        leads_to_input[id] = inputs.contains(&id)
            || differentiable_operands(graph, id).any(|at| leads_to_input[step.operands()[at]]);
    }
    let monomials = monomials(graph);
    let mut terms: Vec<Vec<Term>> = vec![Vec::new(); graph.steps.len()];
    let mut algebra = Algebra { one: graph.constant(1.0), zero: graph.constant(0.0), graph };
    for &(output, gradient) in outputs {
        let unit = Term { wide: algebra.one, narrow: algebra.one, guard: None };
        let term = algebra.times(unit, gradient);
        let is_broadcast = algebra.graph.is_wide(gradient) && !algebra.graph.is_wide(output);
        terms[output].push(if is_broadcast { algebra.summed(term) } else { term });
    }
    for id in (0..terms.len()).rev() {
        let step = algebra.graph.steps[id];
        if terms[id].is_empty() || step.op.is_leaf() {
            continue;
        }
        let gradient = algebra.merged(&terms[id]);
        if let Monomial { base, degree: degree @ 2.., factor } = monomials[id] {
            let mut term = algebra.scaled(gradient, factor * degree as f64);
            let power = (2..degree).fold(base, |power, _| algebra.step(Op::Mul, [power, base]));
            term = algebra.times(term, power);
            terms[base].push(term);
            continue;
        }
        for position in differentiable_operands(algebra.graph, id) {
            let operand = step.operands()[position];
            if leads_to_input[operand] {
                let term = algebra.passed_on(gradient, id, position);
                terms[operand].push(term);
            }
        }
    }
    inputs.iter().map(|&input| algebra.total(&terms[input])).collect()
}

/// `factor · base^degree`. The product rule would give the base a term for each of its occurrences, and the power
/// rule gives it one.
#[derive(Clone, Copy)]
struct Monomial {
    base: Id,
    degree: usize,
    factor: f64,
}

/// Each step as a monomial, which may be just that step.
fn monomials(graph: &Graph) -> Vec<Monomial> {
    const HIGHEST_DEGREE: usize = 4;
    let mut all: Vec<Monomial> = Vec::new();
    for (id, step) in graph.steps.iter().enumerate() {
        let itself = Monomial { base: id, degree: 1, factor: 1.0 };
        let mut monomial = itself;
        if let (Op::Mul, &[a, b]) = (step.op, step.operands()) {
            let (left, right) = (all[a], all[b]);
            let degree = left.degree + right.degree;
            match (graph.value_of(a), graph.value_of(b)) {
                (Some(factor), _) => monomial = Monomial { factor: factor * right.factor, ..right },
                (_, Some(factor)) => monomial = Monomial { factor: factor * left.factor, ..left },
                _ if left.base == right.base && degree <= HIGHEST_DEGREE => {
                    monomial =
                        Monomial { base: left.base, degree, factor: left.factor * right.factor }
                }
                _ => {}
            }
        }
        // The factor and the power are computed apart, so neither may be far from the size of their product.
        let is_moderate = (1e-3..=1e3).contains(&monomial.factor.abs());
        all.push(if is_moderate { monomial } else { itself });
    }
    all
}

fn differentiable_operands(graph: &Graph, id: Id) -> std::ops::Range<usize> {
    let step = graph.steps[id];
    match step.op {
        Op::Detach | Op::Lt | Op::Le | Op::Eq | Op::Ne => 0..0,
        Op::Call(Elementary::Floor | Elementary::Round) => 0..0,
        Op::Pow if graph.value_of(step.operands()[1]) == Some(0.0) => 0..0,
        Op::Select => 1..3,
        _ => 0..step.operands().len(),
    }
}

struct Algebra<'a> {
    graph: &'a mut Graph,
    one: Id,
    zero: Id,
}

impl Algebra<'_> {
    /// The term that the step `y`, whose gradient is `g`, gives its operand at `position`.
    fn passed_on(&mut self, g: Term, y: Id, position: usize) -> Term {
        let step = self.graph.steps[y];
        let (x, first) = (step.operands()[position], step.operands()[0]);
        let is_broadcast = (step.is_wide || step.op.is_reduction()) && !self.graph.is_wide(x);
        if is_broadcast && step.op == Op::Div && position == 1 {
            // -Σ g a / b / b has no division for each element.
            let products = self.times(g, first);
            let sum = self.summed(products);
            let quotient = self.over(sum, x);
            let quotient = self.over(quotient, x);
            return self.scaled(quotient, -1.0);
        }
        let term = self.by_rule(g, y, position);
        if !is_broadcast {
            return term;
        }
        // Where nothing follows that could spoil a sum of zeros, it needs no guard.
        let is_final = self.graph.steps[x].op.is_leaf()
            && self.graph.value_of(term.narrow).is_some_and(f64::is_finite);
        let sum = self.summed(term);
        let has_wide_guard = term.guard.is_some_and(|guard| self.graph.is_wide(guard.condition));
        if is_final && has_wide_guard { Term { guard: None, ..sum } } else { sum }
    }

    fn by_rule(&mut self, g: Term, y: Id, position: usize) -> Term {
        let step = self.graph.steps[y];
        let x = step.operands()[position];
        let other = || step.operands()[1 - position];
        match (step.op, position) {
            (Op::Add | Op::RowSum, _) | (Op::Sub, 0) => g,
            (Op::Sub, _) => self.scaled(g, -1.0),
            (Op::Mul, _) => self.times(g, other()),
            (Op::Div, 0) => self.over(g, other()),
            (Op::Div, _) => {
                let quotient = self.over(g, x);
                let product = self.times(quotient, y);
                self.scaled(product, -1.0)
            }
            (Op::Pow, 0) => self.of_base(g, x, other()),
            (Op::Pow, _) => self.of_exponent(g, y, other(), x),
            (Op::Abs, _) => {
                let (above, below) =
                    (self.step(Op::Lt, [self.zero, x]), self.step(Op::Lt, [x, self.zero]));
                let sign = self.step(Op::Sub, [above, below]);
                self.times(g, sign)
            }
            (Op::Sqrt, _) => {
                let quotient = self.over(g, y);
                self.scaled(quotient, 0.5)
            }
            (Op::Call(function), _) => self.of_function(g, function, x, y),
            (Op::Max | Op::Min, _) => {
                let loses =
                    self.step(Op::Lt, if step.op == Op::Max { [x, other()] } else { [other(), x] });
                let (ties, half) = (self.step(Op::Eq, [x, other()]), self.graph.constant(0.5));
                let share = self.step(Op::Select, [ties, half, self.one]);
                let shared = self.times(g, share);
                self.guarded(shared, loses, false)
            }
            (Op::RowMax, _) => {
                let (loses, ties) = (self.step(Op::Lt, [x, y]), self.step(Op::Eq, [x, y]));
                let winners = self.step(Op::RowSum, [ties]);
                let shared = self.over(g, winners);
                self.guarded(shared, loses, false)
            }
            (Op::Select, _) => self.guarded(g, step.operands()[0], position == 1),
            (op, _) => unreachable!("{op:?} passes no gradient on"),
        }
    }

    fn of_function(&mut self, g: Term, function: Elementary, x: Id, y: Id) -> Term {
        let call = |algebra: &mut Self, function, x| algebra.step(Op::Call(function), [x]);
        let (slope, factor) = match function {
            Elementary::Log => return self.over(g, x),
            Elementary::Log1p => {
                let sum = self.step(Op::Add, [x, self.one]);
                return self.over(g, sum);
            }
            Elementary::Exp => (y, 1.0),
            Elementary::ExpM1 => (call(self, Elementary::Exp, x), 1.0),
            Elementary::Sin => (call(self, Elementary::Cos, x), 1.0),
            Elementary::Cos => (call(self, Elementary::Sin, x), -1.0),
            Elementary::Softplus => (call(self, Elementary::Sigmoid, x), 1.0),
            Elementary::Tanh => {
                let square = self.step(Op::Mul, [y, y]);
                (self.step(Op::Sub, [self.one, square]), 1.0)
            }
            Elementary::Sigmoid => {
                let rest = self.step(Op::Sub, [self.one, y]);
                (self.step(Op::Mul, [y, rest]), 1.0)
            }
            Elementary::Erf => {
                let (square, minus_one) = (self.step(Op::Mul, [x, x]), self.graph.constant(-1.0));
                let exponent = self.step(Op::Mul, [square, minus_one]);
                (call(self, Elementary::Exp, exponent), FRAC_2_SQRT_PI)
            }
            Elementary::Floor | Elementary::Round => unreachable!("they pass no gradient on"),
        };
        let product = self.times(g, slope);
        self.scaled(product, factor)
    }

    /// e xᵉ⁻¹, and 0 where e is.
    fn of_base(&mut self, g: Term, base: Id, exponent: Id) -> Term {
        let lower = self.step(Op::Sub, [exponent, self.one]);
        let power = self.step(Op::Pow, [base, lower]);
        let product = self.times(g, power);
        let term = self.times(product, exponent);
        match self.graph.value_of(exponent) {
            Some(_) => term,
            None => self.guarded(term, exponent, true),
        }
    }

    /// xᵉ ln x, and 0 where x is 0 and e is not negative.
    fn of_exponent(&mut self, g: Term, power: Id, base: Id, exponent: Id) -> Term {
        let logarithm = self.step(Op::Call(Elementary::Log), [base]);
        let product = self.times(g, power);
        let term = self.times(product, logarithm);
        let is_negative = self.step(Op::Lt, [exponent, self.zero]);
        let has_slope = self.step(Op::Select, [base, self.one, is_negative]);
        self.guarded(term, has_slope, true)
    }

    fn step<const N: usize>(&mut self, op: Op, operands: [Id; N]) -> Id {
        self.graph.apply(op, &operands)
    }

    fn times(&mut self, term: Term, factor: Id) -> Term {
        // (a b) f as (f a) b, where a and b lie in memory: f has just been computed, and nothing need be stored.
        let step = self.graph.steps[term.wide];
        if let (Op::Mul, &[a, b]) = (step.op, step.operands())
            && self.graph.is_wide(factor)
            && [a, b, factor].map(|id| self.is_in_memory(id)) == [true, true, false]
        {
            let product = self.step(Op::Mul, [factor, a]);
            return Term { wide: self.step(Op::Mul, [product, b]), ..term };
        }
        self.combined(Op::Mul, term, factor)
    }

    /// Whether a step is an input, or one times a constant.
    fn is_in_memory(&self, id: Id) -> bool {
        let step = self.graph.steps[id];
        let is_scaled = step.op == Op::Mul
            && step.operands().iter().all(|&id| self.graph.steps[id].op.is_leaf())
            && step.operands().iter().any(|&id| self.graph.value_of(id).is_some());
        step.op.is_leaf() || is_scaled
    }

    fn over(&mut self, term: Term, divisor: Id) -> Term {
        self.combined(Op::Div, term, divisor)
    }

    fn scaled(&mut self, term: Term, factor: f64) -> Term {
        let factor = self.graph.constant(factor);
        self.times(term, factor)
    }

    fn combined(&mut self, op: Op, term: Term, other: Id) -> Term {
        match self.graph.is_wide(other) {
            true => Term { wide: self.step(op, [term.wide, other]), ..term },
            false => Term { narrow: self.step(op, [term.narrow, other]), ..term },
        }
    }

    /// `value` where the guard holds, and 0 elsewhere.
    fn masked(&mut self, guard: Option<Guard>, value: Id) -> Id {
        match guard {
            None => value,
            Some(Guard { condition, holds: true }) => {
                self.step(Op::Select, [condition, value, self.zero])
            }
            Some(Guard { condition, holds: false }) => {
                self.step(Op::Select, [condition, self.zero, value])
            }
        }
    }

    fn guarded(&mut self, term: Term, condition: Id, holds: bool) -> Term {
        let mut guard = Guard { condition, holds };
        if term.guard.is_some_and(|earlier| earlier != guard) {
            let inner = self.masked(Some(guard), self.one);
            guard = Guard { condition: self.masked(term.guard, inner), holds: true };
        }
        Term { guard: Some(guard), ..term }
    }

    /// The sum of a term along its row. Its guard holds if it did for any element.
    fn summed(&mut self, term: Term) -> Term {
        let (wide_guard, mut guard) = match term.guard {
            Some(guard) if self.graph.is_wide(guard.condition) => (Some(guard), None),
            guard => (None, guard),
        };
        if wide_guard.is_some() {
            let taken = self.masked(wide_guard, self.one);
            guard = Some(Guard { condition: self.step(Op::RowSum, [taken]), holds: true });
        }
        let values = self.masked(wide_guard, term.wide);
        let sum = self.step(Op::RowSum, [values]);
        Term { wide: self.one, narrow: self.step(Op::Mul, [sum, term.narrow]), guard }
    }

    /// The sum of `terms` as one term.
    fn merged(&mut self, terms: &[Term]) -> Term {
        let groups = self.by_guard(terms);
        if let [only] = groups[..] {
            return only;
        }
        let guards: Option<Vec<Guard>> = groups.iter().map(|group| group.guard).collect();
        let guard = guards.map(|guards| {
            let mut any = self.zero;
            for Guard { condition, holds } in guards {
                let [yes, no] = if holds { [self.one, any] } else { [any, self.one] };
                any = self.step(Op::Select, [condition, yes, no]);
            }
            Guard { condition: any, holds: true }
        });
        let total = self.total(&groups);
        self.times(Term { wide: self.one, narrow: self.one, guard }, total)
    }

    /// The sum of `terms` as a step.
    fn total(&mut self, terms: &[Term]) -> Id {
        let mut values = Vec::new();
        for Term { wide, narrow, guard } in self.by_guard(terms) {
            let product = self.step(Op::Mul, [wide, narrow]);
            values.push(self.masked(guard, product));
        }
        self.sum_of(&values)
    }

    /// Adds up the terms that have the same guard. A factor that they share is multiplied only once.
    fn by_guard(&mut self, terms: &[Term]) -> Vec<Term> {
        let mut collected: Vec<Term> = Vec::new();
        for &term in terms {
            let shares_a_factor = |other: &&mut Term| {
                other.guard == term.guard
                    && (other.wide == term.wide || other.narrow == term.narrow)
            };
            match collected.iter_mut().find(shares_a_factor) {
                Some(other) if other.wide == term.wide => {
                    other.narrow = self.step(Op::Add, [other.narrow, term.narrow])
                }
                Some(other) => other.wide = self.step(Op::Add, [other.wide, term.wide]),
                None => collected.push(term),
            }
        }
        let mut groups: Vec<Term> = Vec::new();
        for term in collected {
            let Some(group) = groups.iter_mut().find(|group| group.guard == term.guard) else {
                groups.push(term);
                continue;
            };
            let products = [*group, term].map(|term| self.step(Op::Mul, [term.wide, term.narrow]));
            let sum = self.sum_of(&products);
            *group = self.times(Term { wide: self.one, narrow: self.one, ..term }, sum);
        }
        groups
    }

    fn sum_of(&mut self, values: &[Id]) -> Id {
        let zero = self.zero;
        values.iter().copied().reduce(|sum, value| self.step(Op::Add, [sum, value])).unwrap_or(zero)
    }
}
