//! Runs a program on the CPU, in an interpreter that each thread takes along its own rows.

mod code;
mod lanes;
mod machine;
mod prefetching;
mod rows;
mod streams;
mod worker;

use std::sync::OnceLock;

use candle_core::{Result, Storage, Tensor};
use code::{Code, Pass, Role, RowKind};
use machine::Opcode;
use rows::{Offsets, Rows};
use streams::{Reading, Values, Writing};
use worker::Work;

use super::launch::{Launch, Source};
use super::program::Program;
use super::space::{Destination, is_wide};
use crate::cpu::{Output, Real, Strided, filled, fits_cache, pool, require_room};
use crate::primitives::{output_over, untracked};

/// The instructions that have been made of one program, for each kind of row.
#[derive(Debug, Default)]
pub(super) struct Codes([OnceLock<Code>; 3]);

/// How one result is written.
struct Route {
    destination: Destination,
    offsets: Offsets,
    is_in_place: bool,
    /// The source whose memory it takes over.
    replaces: Option<usize>,
}

pub(super) fn run<A: Real>(launch: &Launch, codes: &Codes) -> Result<Vec<Tensor>> {
    let views = launch.views();
    let wide_results: Vec<bool> = views.iter().map(|view| is_wide(view)).collect();
    let rows = Rows::new::<A>(launch.space, &views);
    let code = code_for(launch.program, codes, &wide_results, &rows);
    let routes = routes::<A>(launch, code, &rows);
    let mut outputs = Vec::new();
    for (route, target) in routes.iter().zip(&launch.targets) {
        let Route { destination, .. } = route;
        let (dtype, len) =
            (launch.written_dtype(target, destination), destination.dims.iter().product());
        outputs.push(match route.replaces {
            Some(source) => output_over::<A>(&launch.sources[source].tensor)?,
            None if destination.adds => match filled(0.0, len, dtype)? {
                Storage::Cpu(zeros) => Output::over(zeros, len),
                _ => unreachable!("it is a CPU kernel that fills"),
            },
            None => Output::new(dtype, len)?,
        });
    }

    let tensors = launch.sources.iter().map(|source| Strided::new(&source.tensor));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let reading = |(at, (source, tensor)): (usize, (&Source, _))| {
        let replaced_by = routes.iter().position(|route| route.replaces == Some(at));
        read(&rows, source, tensor, replaced_by)
    };
    let readings = launch.sources.iter().zip(&tensors).enumerate().map(reading).collect();
    let (mut writings, mut shapes) = (Vec::new(), Vec::new());
    for ((route, output), is_wide) in routes.into_iter().zip(&mut outputs).zip(wide_results) {
        let Route {
            destination: Destination { dims, adds, strides }, offsets, is_in_place, ..
        } = route;
        let piece_stride = adds.then_some(strides[rows.tiling.inner]);
        writings.push(Writing {
            output: output.scattered(),
            offsets,
            is_wide,
            is_in_place,
            piece_stride,
        });
        shapes.push(dims);
    }
    let number = |role: &Role| if let Role::Number(op) = role { launch.number(*op) } else { None };
    let numbers = code.roles.iter().map(number).collect();
    let mut work = Work::<A> {
        rows: &rows,
        roles: &code.roles,
        passes: Vec::new(),
        numbers,
        readings,
        writings,
    };
    let len = launch.space.dims.iter().product();
    work.passes = code.passes.iter().map(|pass| completed(pass, &work)).collect();
    if !fits_cache(len) {
        prefetching::add_to(&mut work);
    }

    let jobs = rows.jobs();
    require_room(pool::threads_for(jobs.len(), len).saturating_mul(work.room_len()), A::DTYPE)?;
    // SAFETY: each job is run once.
    pool::run(len, jobs, &|_, rows| unsafe { work.run(rows) });
    drop(work);

    let mut results = Vec::new();
    for ((output, dims), target) in outputs.into_iter().zip(shapes).zip(&launch.targets) {
        // SAFETY: the jobs have all the rows between them, and each row writes its part of every result.
        results.push(target.finish(&untracked(unsafe { output.finish_scattered() }, dims))?);
    }
    Ok(results)
}

fn code_for<'a>(
    program: &Program,
    codes: &'a Codes,
    wide_results: &[bool],
    rows: &Rows,
) -> &'a Code {
    /// The values that a thread may keep from stage to stage.
    const MOST_KEPT: usize = 1 << 19;
    let of = |kind: RowKind| {
        codes.0[kind as usize].get_or_init(|| Code::new(program, wide_results, kind))
    };
    if rows.is_flat {
        return of(RowKind::Flat);
    }
    let kept = of(RowKind::Usual).roles.iter().filter(|&&role| role == Role::Kept).count();
    of(if kept * rows.per_block * rows.tiling.width > MOST_KEPT {
        RowKind::TooLongToKeep
    } else {
        RowKind::Usual
    })
}

/// Whether the interpreter can go along a wide tensor's own memory.
fn is_reachable(rows: &Rows, offsets: &Offsets) -> bool {
    !rows.is_flat || offsets.are_dense(rows.tiling.width)
}

fn routes<A: Real>(launch: &Launch, code: &Code, rows: &Rows) -> Vec<Route> {
    let mut routes: Vec<Route> = Vec::new();
    for (position, target) in launch.targets.iter().enumerate() {
        let destination = rows.tiling.destination(&target.view);
        let mut strides = destination.strides.clone();
        if destination.adds {
            strides[rows.tiling.inner] = 0;
        }
        let offsets = Offsets::new(&rows.tiling, &strides);
        let is_in_place = is_wide(&target.view)
            && launch.written_dtype(target, &destination) == A::DTYPE
            && is_reachable(rows, &offsets)
            && !(rows.is_flat && destination.adds);
        // Overwriting a gradient saves a buffer, and fetching that from memory.
        let can_give_way = |&at: &usize| {
            let Source { tensor, view, is_own } = &launch.sources[at];
            *is_own
                && tensor.elem_count() > 0
                && (view, view, tensor.dtype()) == (&launch.space.dims, &target.view, A::DTYPE)
                && routes.iter().all(|route| route.replaces != Some(at))
                && code.may_overwrite(at, position)
        };
        let replaces = (0..launch.sources.len()).filter(|_| is_in_place).find(can_give_way);
        routes.push(Route { destination, offsets, is_in_place, replaces });
    }
    routes
}

fn read<'a, A: Real>(
    rows: &Rows,
    source: &Source,
    tensor: &'a Strided,
    replaced_by: Option<usize>,
) -> Reading<'a, A> {
    let (offsets, is_wide) =
        (Offsets::new(&rows.tiling, &rows.tiling.strides(&source.view)), is_wide(&source.view));
    let values = match replaced_by {
        Some(result) => Values::UnderResult(result),
        None => match tensor.in_place() {
            Some(values) if is_wide && is_reachable(rows, &offsets) => Values::InPlace(values),
            _ => Values::Copied(tensor),
        },
    };
    Reading { values, offsets, is_wide }
}

/// The pass as it runs here: it adds into the results whose rows are summed in place, and has its form for the ends
/// of rows.
fn completed<A: Real>(pass: &Pass, work: &Work<A>) -> Pass {
    let mut pass = pass.clone();
    for instruction in &mut pass.instructions {
        if let Some(&Role::Result(at)) = work.roles.get(instruction.a as usize)
            && work.writings[at].is_in_place
            && work.writings[at].piece_stride.is_some()
        {
            instruction.opcode = Opcode::AddInto;
        }
    }
    pass.for_part_of_a_tile = pass.instructions.clone();
    for instruction in &mut pass.for_part_of_a_tile {
        if matches!(instruction.opcode, Opcode::SumInto | Opcode::MaxInto) {
            instruction.opcode = Opcode::Store;
        }
    }
    pass
}
