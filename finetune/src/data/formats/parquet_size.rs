//! Measures a Parquet file before its rows are built, since a few bytes can stand for gigabytes.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use parquet::basic::CompressionCodec;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{AsBytes, DataType};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::limits::{require_in_proportion, require_record_fits};
use super::parquet::unless_damaged;

/// Parquet stores a repeated value once, so it packs further than gzip does.
const MOST_TIMES: u64 = 1000;
/// What a value counts for besides its own bytes, so that nulls and empty strings are not free.
const VALUE_BYTES: usize = 16;

/// Reads every column once, and keeps nothing.
pub fn check(file: File) -> Result<()> {
    let packed = file.metadata()?.len();
    let reader = unless_damaged(|| SerializedFileReader::new(file))?;
    check_footer(reader.metadata(), packed)?;
    let (mut unpacked, mut rows_before) = (0, 0);
    for number in 0..reader.num_row_groups() {
        let group = unless_damaged(|| reader.get_row_group(number))?;
        let rows = group.metadata().num_rows();
        for column in 0..group.num_columns() {
            let mut column = unless_damaged(|| group.get_column_reader(column))?;
            let mut row = 0;
            while let Some(bytes) = unless_damaged(|| size_of_next_cell(&mut column))? {
                row += 1;
                unpacked += bytes as u64;
                require_in_proportion(unpacked, packed, MOST_TIMES)?;
                require_record_fits(bytes).with_context(|| format!("row {}", rows_before + row))?;
            }
            ensure!(row == rows, "the Parquet file is damaged: a column has {row} of {rows} rows");
        }
        rows_before += rows;
    }
    Ok(())
}

/// What can be told without unpacking a page.
fn check_footer(metadata: &ParquetMetaData, packed: u64) -> Result<()> {
    let mut unpacked = 0u64;
    for column in metadata.row_groups().iter().flat_map(|group| group.columns()) {
        let codec = column.compression_codec();
        ensure!(
            !matches!(codec, CompressionCodec::BROTLI | CompressionCodec::LZO),
            "it is compressed with {codec:?}; save it with snappy, zstd, gzip or lz4"
        );
        let values = column.num_values().saturating_mul(VALUE_BYTES as i64);
        unpacked = unpacked.saturating_add(values.max(column.uncompressed_size()).unsigned_abs());
    }
    require_in_proportion(unpacked, packed, MOST_TIMES)
}

fn size_of_next_cell(column: &mut ColumnReader) -> Result<Option<usize>> {
    match column {
        ColumnReader::BoolColumnReader(column) => size_of_next(column),
        ColumnReader::Int32ColumnReader(column) => size_of_next(column),
        ColumnReader::Int64ColumnReader(column) => size_of_next(column),
        ColumnReader::Int96ColumnReader(column) => size_of_next(column),
        ColumnReader::FloatColumnReader(column) => size_of_next(column),
        ColumnReader::DoubleColumnReader(column) => size_of_next(column),
        ColumnReader::ByteArrayColumnReader(column) => size_of_next(column),
        ColumnReader::FixedLenByteArrayColumnReader(column) => size_of_next(column),
    }
}

/// Strings point into their page here, so one that is repeated is not copied.
fn size_of_next<T: DataType>(column: &mut ColumnReaderImpl<T>) -> Result<Option<usize>> {
    let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
    let (rows, _, levels) =
        column.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
    let bytes: usize = values.iter().map(|value| value.as_bytes().len()).sum();
    Ok((rows > 0).then_some(bytes + levels * VALUE_BYTES))
}
