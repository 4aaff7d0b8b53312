//! An index of a PTX file. A file holds hundreds of kernels, so each is decoded on first use.

use super::builder::build_kernel;
use super::syntax::split_name;
use super::{Kernel, Variable};
use crate::{Result, lock};
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

#[derive(Default)]
pub struct Module {
    text: &'static str,
    /// The number in `.target sm_80`.
    pub target: Option<u32>,
    kernels: HashMap<&'static str, Entry>,
    /// The text from each device function's header on.
    pub(super) functions: HashMap<&'static str, &'static str>,
    /// The declaration of each variable.
    pub(super) variables: HashMap<&'static str, &'static str>,
    /// The name of each source file, by its number in `.loc`.
    pub(super) files: HashMap<&'static str, &'static str>,
}

struct Entry {
    text: &'static str,
    decoded: OnceLock<Result<Kernel>>,
}

impl Module {
    /// Modules last as long as the process, because every test's device loads the same few again.
    pub fn load(text: &str) -> &'static Self {
        static LOADED: Mutex<Vec<&Module>> = Mutex::new(vec![]);
        let mut loaded = lock(&LOADED);
        loaded.iter().copied().find(|module| module.text == text).unwrap_or_else(|| {
            let module = Box::leak(Box::new(Self::index(text.to_owned().leak())));
            loaded.push(module);
            module
        })
    }

    /// Relies on nvcc's layout, where top-level declarations start at the left margin.
    fn index(text: &'static str) -> Self {
        let mut module = Self { text, ..Self::default() };
        let mut next_line = 0;
        for line in text.split_inclusive('\n') {
            let start = next_line;
            next_line += line.len();
            if let Some(file) = line.trim_start().strip_prefix(".file") {
                let mut pieces = file.split('"');
                let number = pieces.next().map(str::trim);
                let name = pieces.next().and_then(|path| path.rsplit('/').next());
                module.files.extend(number.zip(name));
            } else if !line.starts_with('.') {
                continue;
            } else if let Some(name) = line.strip_prefix(".target") {
                let digits = name.split(|character: char| !character.is_ascii_digit());
                module.target = digits.filter_map(|digits| digits.parse().ok()).next();
            } else if let Some(at) = line.find(".entry ") {
                let text = &text[start + at + ".entry ".len()..];
                module.kernels.insert(split_name(text).1, Entry { text, decoded: OnceLock::new() });
            } else if let Some(at) = line.find(".func ").filter(|_| !line.starts_with(".extern")) {
                // A definition comes after its prototype, and replaces it here.
                let text = &text[start + at + ".func ".len()..];
                module.functions.insert(split_name(text).1, text);
            } else if let Some((declaration, _)) = line.split_once(';') {
                let name = Variable::declared_name(declaration);
                module.variables.extend(name.map(|name| (name, declaration)));
            }
        }
        module
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &'static str> {
        self.kernels.keys().copied()
    }

    pub fn kernel(&self, name: &str) -> Result<&Kernel> {
        let (name, entry) =
            self.kernels.get_key_value(name).ok_or_else(|| format!("no kernel named {name}"))?;
        let decoded = entry.decoded.get_or_init(|| build_kernel(self, name, entry.text));
        decoded.as_ref().map_err(String::clone)
    }
}
