//! Loading modules and launching their kernels.

use super::device::{CAPABILITY, REGISTERS, RESIDENT_BLOCKS, RESIDENT_THREADS, SHARED_BYTES};
use super::{Failure, OrStatus, TRACE, fail};
use super::{INVALID_PTX, INVALID_VALUE, LAUNCH_FAILED, NOT_FOUND, NOT_SUPPORTED};
use crate::counts::{self, Call};
use crate::exec::{self, MAX_OPT_IN_BYTES, MAX_THREADS, Shape};
use crate::ptx::{Kernel, Module, Space};
use crate::{Result, traffic};
use std::ffi::{CStr, c_char, c_void};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

fn load(image: &[u8]) -> Result<*const c_void, Failure> {
    let Some(text) = str::from_utf8(image).ok().filter(|text| text.contains(".version")) else {
        return fail(INVALID_PTX, "the module is not PTX text");
    };
    if let Some(folder) = std::env::var_os("PTXSIM_KEEP_MODULES") {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(text);
        let path = Path::new(&folder).join(format!("{hash:016x}.ptx"));
        let written = std::fs::write(&path, text);
        written.map_err(|error| format!("{}: {error}", path.display())).or_status(NOT_FOUND)?;
    }
    let (module, device) = (Module::load(text), *CAPABILITY);
    match module.target {
        Some(target) if target as usize <= device => Ok(ptr::from_ref(module).cast()),
        Some(target) => {
            fail(INVALID_PTX, format!("the target is sm_{target}, and the device sm_{device}"))
        }
        None => fail(INVALID_PTX, "the module has no target"),
    }
}

/// Arguments in one buffer, whose size must be that of the kernel's parameters.
unsafe fn split_buffer<'a>(kernel: &Kernel, extra: *const usize) -> Result<Vec<&'a [u8]>> {
    // SAFETY: the caller vouches for keys and values, which point to a buffer and to its size.
    let buffer = unsafe {
        let [1, start, 2, size, 0] = extra.cast::<[usize; 5]>().read() else {
            return Err("invalid launch: `extra` is not a buffer and its size".into());
        };
        slice::from_raw_parts(start as *const u8, *(size as *const usize))
    };
    let layouts: Vec<_> = (0..).map_while(|index| parameter_layout(kernel, index)).collect();
    let expected = layouts.last().map_or(0, |(offset, size)| offset + size);
    if buffer.len() != expected {
        return Err(format!(
            "invalid launch: {} bytes of arguments, expected {expected}",
            buffer.len()
        ));
    }
    Ok(layouts.into_iter().map(|(offset, size)| &buffer[offset..][..size]).collect())
}

/// Only ptxas knows a kernel's registers, so this takes the most that its launch bounds allow.
fn resident_blocks(kernel: &Kernel, threads: usize, dynamic_bytes: usize) -> usize {
    let promised =
        kernel.max_threads.unwrap_or(MAX_THREADS as u32) * kernel.min_blocks.unwrap_or(1);
    let registers = (REGISTERS / promised as usize).min(256) / 8 * 8;
    // The driver takes a kilobyte of each block for itself.
    let shared_bytes = kernel.sizes(Space::Shared).sum::<usize>() + dynamic_bytes + 1024;
    let by_threads = RESIDENT_THREADS.min(REGISTERS / registers) / threads.next_multiple_of(32);
    RESIDENT_BLOCKS.min(by_threads).min(SHARED_BYTES / shared_bytes)
}

/// In this form the driver is told neither the number of the arguments nor their sizes, so a null pointer is the
/// only mistake that can be seen here.
unsafe fn read_arguments<'a>(kernel: &Kernel, pointers: *const *const u8) -> Result<Vec<&'a [u8]>> {
    let read = |(index, size)| {
        // SAFETY: the caller vouches for one pointer per parameter, to a value of that size.
        unsafe {
            if pointers.is_null() || pointers.add(index).read().is_null() {
                return Err(format!("invalid launch: argument {index} is missing"));
            }
            Ok(slice::from_raw_parts(pointers.add(index).read(), size))
        }
    };
    kernel.sizes(Space::Param).enumerate().map(read).collect()
}

unsafe fn launch(
    kernel: &Kernel,
    shape: Shape,
    pointers: *const *const u8,
    extra: *const usize,
) -> Result<(), Failure> {
    let name = kernel.name;
    let named = |message| format!("{name}: {message}");
    shape.check(kernel).map_err(named).or_status(INVALID_VALUE)?;
    // SAFETY: the contract is the same.
    let arguments = unsafe {
        if extra.is_null() { read_arguments(kernel, pointers) } else { split_buffer(kernel, extra) }
    };
    let arguments = arguments.map_err(named).or_status(INVALID_VALUE)?;
    let traffic = match counts::record(Call::Launch) {
        true => exec::run(kernel, shape, &arguments).map_err(named).or_status(LAUNCH_FAILED)?,
        false => shape.traffic(),
    };
    if *TRACE {
        eprintln!(
            "ptxsim: launch {name} {:?} {:?} loaded={} stored={} distinct_loaded={} sectors={}",
            shape.grid,
            shape.block,
            traffic.loaded,
            traffic.stored,
            traffic.distinct_loaded,
            traffic.sectors
        );
    }
    traffic::record(name, traffic);
    Ok(())
}

/// The offset and the size of a parameter, with the parameters laid out as a C struct.
fn parameter_layout(kernel: &Kernel, index: usize) -> Option<(usize, usize)> {
    let parameters = kernel.variables.iter().take_while(|variable| variable.space == Space::Param);
    let mut layouts = parameters.scan(0usize, |end, parameter| {
        let (offset, size) = (end.next_multiple_of(parameter.alignment), parameter.size?);
        *end = offset + size;
        Some((offset, size))
    });
    layouts.nth(index)
}

export! {
    fn cuModuleLoadData(module: *mut *const c_void, image: *const c_char) {
        *module = load(CStr::from_ptr(image).to_bytes())?;
    }
    fn cuModuleLoad(module: *mut *const c_void, path: *const c_char) {
        let path = CStr::from_ptr(path).to_string_lossy();
        let image = std::fs::read(&*path).map_err(|error| format!("{path}: {error}"));
        *module = load(&image.or_status(NOT_FOUND)?)?;
    }
    fn cuModuleUnload() {}
    fn cuModuleGetFunction(
        function: *mut *const c_void, module: *const c_void, name: *const c_char,
    ) {
        let kernel = (*module.cast::<Module>()).kernel(&CStr::from_ptr(name).to_string_lossy());
        *function = ptr::from_ref(kernel.or_status(NOT_FOUND)?).cast();
    }

    fn cuFuncGetParamInfo(
        function: *const c_void, index: usize, offset: *mut usize, size: *mut usize,
    ) {
        let Some(layout) = parameter_layout(&*function.cast(), index) else {
            return fail(INVALID_VALUE, format!("there is no parameter {index}"));
        };
        if !offset.is_null() {
            *offset = layout.0;
        }
        if !size.is_null() {
            *size = layout.1;
        }
    }
    fn cuFuncGetAttribute(value: *mut i32, attribute: u32, function: *const c_void) {
        let kernel = &*function.cast::<Kernel>();
        *value = match attribute {
            0 => kernel.max_threads.unwrap_or(MAX_THREADS as u32) as i32,
            1 => kernel.sizes(Space::Shared).sum::<usize>() as i32,
            3 => kernel.sizes(Space::Local).sum::<usize>() as i32,
            _ => return fail(NOT_SUPPORTED, format!("attribute {attribute} is not modelled")),
        };
    }
    fn cuFuncSetAttribute(function: *const c_void, attribute: u32, value: i32) {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
        if attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES {
            if value as usize > MAX_OPT_IN_BYTES {
                return fail(INVALID_VALUE, format!("{value} bytes of shared memory are too many"));
            }
            (*function.cast::<Kernel>()).opted_in_bytes.store(value as usize, Relaxed);
        }
    }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: *mut i32, function: *const c_void, threads: i32, dynamic_bytes: usize,
    ) {
        *blocks = resident_blocks(&*function.cast(), threads as usize, dynamic_bytes) as i32;
    }

    fn cuLaunchKernel(
        function: *const c_void,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared_bytes: u32, _stream: usize, arguments: *const *const u8,
        extra: *const usize,
    ) {
        let shape = Shape {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared_bytes: dynamic_shared_bytes as usize,
        };
        launch(&*function.cast(), shape, arguments, extra)?;
    }
}
