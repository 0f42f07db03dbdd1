//! A communicator's settings, from `RANKFOLD_*` variables and the caller's `ncclConfig_t`.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::offset_of;
use std::time::Duration;

use rankfold::c_interface::{self, MULTI_NODE, parse, switch};
use rankfold::{Communicator, CommunicatorBuilder, Link, Tuning};

use crate::result::{Failure, Result};

/// These callers expect a rank to wait while a peer loads data, compiles or saves a checkpoint.
const TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// For a watchdog to see a failure and abort.
const TRAP_DELAY: Duration = Duration::from_secs(10);

/// These callers have calls of several communicators in flight, beside kernels of their own. A call's blocks
/// must all be resident, so each takes about as few as NCCL's does.
const MAX_BLOCKS: usize = 24;

const MAGIC: c_uint = 0xCAFE_BEEF;
const UNSET: c_int = c_int::MIN;

/// The start of `ncclConfig_t`. The caller's is as long as its `size` says.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
}

#[derive(Clone)]
pub struct Settings {
    pub builder: CommunicatorBuilder,
    pub is_blocking: bool,
    pub name: Option<String>,
}

impl Settings {
    /// As in NCCL, a variable wins over the configuration.
    ///
    /// # Safety
    /// `config` is null or an `ncclConfig_t` of any release.
    pub unsafe fn read(config: *const Config) -> Result<Self> {
        // SAFETY: the caller has the same duty.
        let (blocking, max_blocks, name) = unsafe { read_config(config)? };
        let timeout = seconds("RANKFOLD_TIMEOUT")?.unwrap_or(TIMEOUT);
        let mut builder = Communicator::builder()
            .timeout(timeout)
            .join_timeout(timeout)
            .trap_delay(trap_delay()?);
        let blocks = parse("RANKFOLD_MAX_BLOCKS", "a number from 1 on", |text| {
            text.parse().ok().filter(|&count| count > 0)
        })?;
        builder = match blocks.or(max_blocks) {
            Some(blocks) => builder.max_blocks(blocks),
            None => c_interface::with_max_blocks_apart(builder, MAX_BLOCKS),
        };
        if let Some(bytes) =
            parse("RANKFOLD_WORKSPACE", "a size in bytes, such as 65536, 512KiB or 64MiB", bytes)?
        {
            builder = builder.workspace_bytes(bytes);
        }
        let link = |text: &str| {
            [Link::Peer, Link::Host]
                .into_iter()
                .find(|link| text.eq_ignore_ascii_case(&link.to_string()))
        };
        if let Some(link) = parse("RANKFOLD_LINK", "peer or host", link)? {
            builder = builder.link(link);
        }
        if let Some(path) = env::var_os("RANKFOLD_TUNING").filter(|path| !path.is_empty()) {
            builder = builder.tuning(Tuning::load(path)?);
        }
        Ok(Self {
            builder,
            is_blocking: switch("NCCL_COMM_BLOCKING")?.or(blocking).unwrap_or(true),
            name,
        })
    }
}

/// Whether a new id is one for several machines.
pub fn wants_several_machines() -> Result<bool> {
    Ok(switch(MULTI_NODE)?.unwrap_or_else(c_interface::launcher_spans_machines))
}

pub fn prints_errors() -> bool {
    is_debug_level(&["WARN", "INFO", "ABORT", "TRACE"])
}

pub fn prints_communicators() -> bool {
    prints_errors() || is_debug_level(&["VERSION"])
}

fn is_debug_level(levels: &[&str]) -> bool {
    env::var("NCCL_DEBUG")
        .is_ok_and(|level| levels.iter().any(|name| name.eq_ignore_ascii_case(level.trim())))
}

/// It gives `blocking`, `maxCTAs` and `commName`, where they are set.
///
/// # Safety
/// As for [`Settings::read`].
unsafe fn read_config(
    config: *const Config,
) -> Result<(Option<bool>, Option<usize>, Option<String>)> {
    if config.is_null() {
        return Ok((None, None, None));
    }
    /// A field, if the caller's release has it.
    macro_rules! field {
        ($name:ident) => {
            // SAFETY: every release has the size, and the caller's struct holds each field that starts within it.
            unsafe { (offset_of!(Config, $name) < (*config).size).then(|| (*config).$name) }
        };
    }
    if field!(magic) != Some(MAGIC) {
        return Err(Failure::argument(
            "config",
            "not initialised",
            "made by NCCL_CONFIG_INITIALIZER",
        ));
    }
    let blocking = match field!(blocking).unwrap_or(UNSET) {
        UNSET => None,
        value @ (0 | 1) => Some(value == 1),
        other => return Err(Failure::argument("blocking", other, "0 or 1")),
    };
    let max_blocks = match field!(max_blocks).unwrap_or(UNSET) {
        UNSET => None,
        count @ 1.. => Some(count as usize),
        other => return Err(Failure::argument("maxCTAs", other, "1 or more")),
    };
    // SAFETY: a name that is set is a C string.
    let text = |name| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    Ok((blocking, max_blocks, field!(name).filter(|name| !name.is_null()).map(text)))
}

fn trap_delay() -> Result<Duration> {
    // In its mode `CleanUpOnly`, PyTorch's watchdog aborts and lets the process live. It first sleeps
    // four times as long as it allows for a dump.
    let torch = |name| env::var(name).ok()?.trim().parse::<u32>().ok();
    let cleans_up = torch("TORCH_NCCL_ASYNC_ERROR_HANDLING") == Some(2);
    let dump_ms =
        if cleans_up { torch("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC").unwrap_or(15_000) } else { 0 };
    Ok(seconds("RANKFOLD_TRAP_DELAY")?
        .unwrap_or(TRAP_DELAY + 4 * Duration::from_millis(dump_ms.into())))
}

fn seconds(name: &'static str) -> Result<Option<Duration>> {
    Ok(parse(name, "a number of seconds", |text| {
        Duration::try_from_secs_f64(text.parse().ok()?).ok()
    })?)
}

/// Units are powers of 1024, with or without `iB`.
fn bytes(text: &str) -> Option<usize> {
    let (number, unit) =
        text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let power = match &*unit.trim().to_lowercase() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        _ => return None,
    };
    number.parse::<usize>().ok()?.checked_mul(1024usize.pow(power))
}
