//! The keys of a file, as values of the right type. Each error names its key.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Written as a u32.
    Integer(i128),
    Number(f32),
    Flag(bool),
    Text(String),
    Integers(Vec<i32>),
    Numbers(Vec<f32>),
    Texts(Vec<String>),
    /// A list of a type that no supported model has.
    OtherList,
}

#[derive(Default)]
pub struct Metadata(pub(super) BTreeMap<String, Value>);

/// What a value can be read as.
pub trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        match self.0.get(key).map(T::from_value) {
            Some(None) => bail!("{key} has another type or range, expected {}", T::EXPECTED),
            found => Ok(found.flatten()),
        }
    }

    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("{key} is missing, expected {}", T::EXPECTED))
    }
}

macro_rules! readable {
    ($type:ty, $expected:literal, $variant:ident($inner:ident) => $read:expr) => {
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                let Value::$variant($inner) = value else { return None };
                $read
            }
        }
    };
}

readable!(usize, "a count", Integer(count) => usize::try_from(*count).ok());
// By way of its digits, so that 1e-5 does not become 9.999999747e-6.
readable!(f64, "a finite number", Number(x) => x.to_string().parse().ok().filter(|_| x.is_finite()));
readable!(bool, "true or false", Flag(flag) => Some(*flag));
readable!(&'a str, "a text", Text(text) => Some(text));
readable!(&'a [i32], "a list of integers", Integers(list) => Some(list));
readable!(&'a [f32], "a list of numbers", Numbers(list) => Some(list));
readable!(&'a [String], "a list of texts", Texts(list) => Some(list));

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Integer(count as i128)
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Number(number as f32)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}
