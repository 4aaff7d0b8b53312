//! The files that the user has named, as one run of records.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use tempfile::NamedTempFile;

use super::fields::{field, is_blank, keys_of};
use super::formats::{self, Columns, Contents, Position, Records, files_in, names_in};
use crate::quoted;

/// Files of plain text, JSON, CSV, TSV or Parquet. All but Parquet may be packed with gzip.
#[derive(Clone, Debug)]
pub struct Files {
    given: Vec<PathBuf>,
    files: Vec<DataFile>,
    columns: Columns,
}

#[derive(Clone, Debug)]
pub(super) struct DataFile {
    path: PathBuf,
    /// What came out of a pipe, which cannot be read twice.
    copy: Option<Arc<NamedTempFile>>,
}

/// Where a record is, such as "data.csv, line 12".
#[derive(Clone, Debug)]
pub(crate) struct Place {
    path: Arc<Path>,
    position: Position,
}

impl Files {
    /// Checks that the paths exist, and that packed files are whole and within the limits.
    /// A folder stands for the files of data in it, in the order of their names.
    pub fn new(paths: &[PathBuf]) -> Result<Self> {
        ensure!(!paths.is_empty(), "no data file was given");
        let mut files: Vec<DataFile> = Vec::new();
        for path in paths {
            files.extend(DataFile::all_at(path).with_context(|| cannot_read(path))?);
        }
        for file in &files {
            formats::check(file.readable_path()).with_context(|| cannot_read(&file.path))?;
        }
        Ok(Self { given: paths.to_vec(), files, columns: Columns::default() })
    }

    /// Renames columns, by pairs of our key and the file's column. The key `ignore` drops a column.
    /// Every file must have each of the columns.
    pub fn with_columns(self, columns: &[(String, String)]) -> Result<Self> {
        let columns = Columns::new(columns)?;
        if !columns.is_empty() {
            self.files.iter().try_for_each(|file| file.require(&columns))?;
        }
        Ok(Self { columns, ..self })
    }

    /// Calls `take` with every record of every file, and adds the record's place to its errors.
    pub(crate) fn each_record(
        &self,
        mut take: impl FnMut(&Place, &Value) -> Result<()>,
    ) -> Result<()> {
        self.iter().try_for_each(|file| self.each_record_of(file, file.records()?, &mut take))
    }

    /// The keys of the first record that have a value, by which to tell the task. Plain text has none.
    pub fn first_keys(&self) -> Result<Vec<String>> {
        let Some(record) = self.first_record()? else { return Ok(Vec::new()) };
        let has_value = |key: &String| field(&record, key).is_some_and(|value| !is_blank(&value));
        Ok(keys_of(&record).into_iter().filter(has_value).collect())
    }

    /// The first record, unless plain text comes before it. An empty cell is there as a key whose value is null.
    fn first_record(&self) -> Result<Option<Value>> {
        for file in self.iter() {
            let Contents::Records(mut records) = file.open()? else { break };
            if let Some(record) = file.next_of(&mut *records)? {
                return self.columns.apply(record).map(Some);
            }
        }
        Ok(None)
    }

    /// The classes of the first file that names those of its labels, as a `ClassLabel` of `datasets` does.
    pub(super) fn declared_classes(&self) -> Result<Option<Vec<String>>> {
        for file in self.iter() {
            if let Some(names) = file.records()?.classes_of(self.columns.source_of("label")) {
                return Ok(Some(names.to_vec()));
            }
        }
        Ok(None)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &DataFile> {
        self.files.iter()
    }

    pub(super) fn each_record_of(
        &self,
        file: &DataFile,
        mut records: Box<dyn Records>,
        mut take: impl FnMut(&Place, &Value) -> Result<()>,
    ) -> Result<()> {
        while let Some(record) = file.next_of(&mut *records)? {
            let place = file.place_of(&*records);
            take(&place, &self.columns.apply(record)?).with_context(|| place.to_string())?;
        }
        Ok(())
    }
}

impl DataFile {
    fn all_at(path: &Path) -> Result<Vec<Self>> {
        let metadata = fs::metadata(path)?;
        if metadata.is_dir() {
            return Ok(files_in(path)?.into_iter().map(|path| Self { path, copy: None }).collect());
        }
        let mut copy = None;
        if !metadata.is_file() {
            let mut file = NamedTempFile::new()?;
            io::copy(&mut File::open(path)?, &mut file)?;
            copy = Some(Arc::new(file));
        }
        Ok(vec![Self { path: path.to_owned(), copy }])
    }

    pub fn open(&self) -> Result<Contents> {
        formats::open(self.readable_path(), &self.path).with_context(|| cannot_read(&self.path))
    }

    fn readable_path(&self) -> &Path {
        self.copy.as_ref().map_or(&self.path, |copy| copy.path())
    }

    fn records(&self) -> Result<Box<dyn Records>> {
        match self.open()? {
            Contents::Records(records) => Ok(records),
            Contents::Text(_) => bail!(
                "{self} is plain text, expected records: JSON, Parquet, or a table whose name ends in .csv or .tsv"
            ),
        }
    }

    fn next_of(&self, records: &mut dyn Records) -> Result<Option<Value>> {
        records.next().with_context(|| self.place_of(records).to_string())
    }

    fn place_of(&self, records: &dyn Records) -> Place {
        Place { path: self.path.as_path().into(), position: records.position() }
    }

    /// Reads on until each of the columns has been seen, since a JSON record may lack a key that the next one has.
    fn require(&self, columns: &Columns) -> Result<()> {
        /// Enough to list the columns of a table, and few enough to search for each record.
        const MAX_NAMES: usize = 1000;
        let (mut records, mut names) = (self.records()?, Vec::new());
        while names.len() < MAX_NAMES
            && columns.missing_from(&names).is_some()
            && let Some(record) = self.next_of(&mut *records)?
        {
            let mut new = names_in(&record)?;
            new.retain(|name| !names.contains(name));
            names.extend(new);
        }
        match columns.missing_from(&names) {
            Some(column) if !names.is_empty() => {
                bail!("{self} has no column {column:?}; its columns are {}", quoted(&names))
            }
            _ => Ok(()),
        }
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

impl fmt::Display for Files {
    /// The paths as they were given.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let paths: Vec<_> = self.given.iter().map(|path| path.display().to_string()).collect();
        formatter.write_str(&paths.join(", "))
    }
}

impl fmt::Display for DataFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, {}", self.path.display(), self.position)
    }
}
