//! What a gradient check found.

use std::fmt::{self, Display, Formatter};

/// How many values of each gradient a failure shows.
pub(super) const SHOWN: usize = 10;

/// The result of a gradient check. `Display` explains a failure.
#[derive(Clone, Debug)]
#[must_use = "a wrong gradient is a report that did not pass, not an error"]
#[non_exhaustive]
pub struct Report {
    /// One entry for each float input, or for each parameter in the order of their names.
    pub inputs: Vec<InputReport>,
}

/// The result for one input or parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InputReport {
    /// The parameter's name, or `input` and the position among the arguments.
    pub name: String,
    /// The shape of the input, and so of both gradients.
    pub shape: Vec<usize>,
    /// How many elements, and in a fast check directions, were within the tolerance.
    pub agreements: usize,
    /// How many elements were not. A fast check examines only a few.
    pub failures: usize,
    /// Elements where the function has a corner or a jump, so that no gradient is right or wrong.
    pub kinks: Vec<Vec<usize>>,
    /// The element with the largest error: among the failures if there are any, and never a kink.
    pub worst: Option<Element>,
    /// The likely cause of a failure.
    pub cause: Option<Cause>,
    /// After a failure, the first ten finite differences.
    pub numerical: Vec<f64>,
    /// After a failure, the first ten values of the backpropagated gradient.
    pub backprop: Vec<f64>,
}

/// Both gradients at one element.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Element {
    /// One coordinate for each dimension.
    pub index: Vec<usize>,
    /// The central difference.
    pub numerical: f64,
    /// What the backward gave.
    pub backprop: f64,
    /// The distance between the two.
    pub error: f64,
    /// The largest distance that passes.
    pub allowed: f64,
}

/// The likely cause of a wrong gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cause {
    /// The output depends on the input, but no gradient reached it.
    GraphCut,
    /// The backward returned only zeros.
    AllZero,
    /// The gradient is this multiple of the right one.
    Factor(f64),
    /// The gradient has the opposite sign.
    Sign,
    /// The gradient holds NaN or infinity.
    NotFinite,
    /// The function itself is not finite near the input.
    OutputNotFinite,
    /// None of the usual patterns fits.
    Unknown,
}

impl Report {
    /// Whether every gradient is right. A check that met nothing but kinks has shown nothing, and
    /// does not pass.
    pub fn passed(&self) -> bool {
        self.inputs.iter().all(|input| input.failures == 0) && !self.met_only_kinks()
    }

    /// The largest distance between the two gradients, kinks aside.
    pub fn max_error(&self) -> f64 {
        let errors = self.inputs.iter().filter_map(|input| Some(input.worst.as_ref()?.error));
        errors.max_by(f64::total_cmp).unwrap_or(0.0)
    }

    /// How many elements were kinks.
    pub fn kinks(&self) -> usize {
        self.inputs.iter().map(|input| input.kinks.len()).sum()
    }

    fn met_only_kinks(&self) -> bool {
        self.kinks() > 0 && self.inputs.iter().all(|input| input.agreements + input.failures == 0)
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.passed() {
            write!(f, "gradient check passed, worst error {:.1e}", self.max_error())?;
        } else if self.met_only_kinks() {
            write!(
                f,
                "gradient check FAILED: every element is a kink, where the function has no derivative, so nothing was checked; try another input"
            )?;
        } else {
            write!(f, "gradient check FAILED")?;
        }
        let mut notable =
            self.inputs.iter().filter(|input| input.failures > 0 || !input.kinks.is_empty());
        notable.try_for_each(|input| write!(f, "\n{input}"))
    }
}

impl Display for InputReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { name, shape, agreements, failures, kinks, .. } = self;
        write!(f, "{name}: {agreements} right, {failures} wrong")?;
        if !kinks.is_empty() {
            write!(f, ", {} at a kink, the first at {:?}", kinks.len(), kinks[0])?;
        }
        let (Some(worst), Some(cause)) = (&self.worst, self.cause) else { return Ok(()) };
        let more = if shape.iter().product::<usize>() > SHOWN { " ..." } else { "" };
        for (label, values) in [("numerical", &self.numerical), ("backprop ", &self.backprop)] {
            write!(f, "\n  {label} shape {shape:?}:")?;
            values.iter().try_for_each(|value| write!(f, " {value:>10.3e}"))?;
            write!(f, "{more}")?;
        }
        let Element { index, numerical, backprop, error, allowed } = worst;
        write!(
            f,
            "\n  worst element {index:?}: numerical {numerical:.6e}, backprop {backprop:.6e}"
        )?;
        write!(f, ", off by {error:.1e} where {allowed:.1e} is allowed\n  likely cause: {cause}")
    }
}

impl Display for Cause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::GraphCut => {
                write!(f, "the graph is cut, by an op with no backward or by `detach`")
            }
            Self::AllZero => write!(f, "the backward returns only zeros"),
            Self::Factor(factor) => {
                write!(f, "a constant factor: the gradient is {factor:.4} times the right one")
            }
            Self::Sign => write!(f, "the sign is flipped"),
            Self::NotFinite => write!(f, "the gradient holds NaN or infinity"),
            Self::OutputNotFinite => {
                write!(f, "the function gives NaN or infinity near this input")
            }
            Self::Unknown => write!(
                f,
                "no simple pattern; look for a missing term, a wrong index or a cut branch"
            ),
        }
    }
}
