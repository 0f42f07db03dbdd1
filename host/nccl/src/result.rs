//! NCCL's result codes, the text of the last error, and the boundary that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Mutex;

use rankfold::{Error, ErrorKind};

use crate::communicator::Handle;
use crate::{lock, settings};

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Code {
    Success,
    Cuda,
    System,
    Internal,
    InvalidArgument,
    InvalidUsage,
    Remote,
    InProgress,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// Where the caller wants a result. It may be null.
#[repr(transparent)]
pub struct Out<T>(Option<NonNull<T>>);

/// Of the whole process, as in NCCL.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

thread_local! {
    /// What this thread was last given of it.
    static GIVEN: RefCell<CString> = RefCell::default();
}

export! {
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        const TEXTS: [&CStr; 8] = [
            c"no error",
            c"a call of CUDA's failed (see ncclGetLastError)",
            c"the set-up or a call of the system's failed (see ncclGetLastError)",
            c"internal error of rankfold (see ncclGetLastError)",
            c"invalid argument (see ncclGetLastError)",
            c"invalid usage (see ncclGetLastError)",
            c"a remote rank has left or failed, or is late (see ncclGetLastError)",
            c"the operation is in progress",
        ];
        usize::try_from(code).ok().and_then(|code| TEXTS.get(code)).unwrap_or(&c"unknown result code").as_ptr()
    }

    fn ncclGetLastError(_comm: Handle) -> *const c_char {
        let give = |given: &RefCell<CString>| {
            let text = CString::new(lock(&LAST_ERROR).replace('\0', " ")).unwrap_or_default();
            // An earlier pointer stays valid for as long as the text is the same.
            if *given.borrow() != text {
                given.replace(text);
            }
            given.borrow().as_ptr()
        };
        GIVEN.try_with(give).unwrap_or(c"".as_ptr())
    }
}

/// Runs the body of the exported `function`.
#[inline]
pub fn run(function: &str, body: impl FnOnce() -> Result) -> Code {
    run_to_code(function, || body().map(|()| Code::Success))
}

/// The same for one that can leave its work in progress.
#[inline]
pub fn run_to_code(function: &str, body: impl FnOnce() -> Result<Code>) -> Code {
    without_panic(body).unwrap_or_else(|failure| failure.record(function))
}

#[inline]
pub fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Failure::new(
            Code::Internal,
            format_args!("it panicked: {}", text.unwrap_or("no message")),
        ))
    })
}

impl Failure {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn argument(name: &str, actual: impl Display, expected: impl Display) -> Self {
        Self::new(
            Code::InvalidArgument,
            format_args!("`{name}` is {actual}, but must be {expected}"),
        )
    }

    pub fn null(name: &str) -> Self {
        Self::argument(name, "null", "a valid pointer")
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Code::InvalidUsage, message)
    }

    /// Makes it the last error. A watchdog gets the same one at each poll, so that is printed once.
    #[cold]
    pub fn record(&self, function: &str) -> Code {
        let text = format!("rankfold: {function}: {}", self.message);
        let is_new = std::mem::replace(&mut *lock(&LAST_ERROR), text.clone()) != text;
        if is_new && settings::prints_errors() {
            print(&text);
        }
        self.code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match (&error, error.kind()) {
            (Error::Mismatch { .. } | Error::Capturing { .. } | Error::RanksDiffer { .. }, _) => {
                Code::InvalidUsage
            }
            (_, ErrorKind::Argument) => Code::InvalidArgument,
            (_, ErrorKind::Peer) => Code::Remote,
            (_, ErrorKind::Setup) => Code::System,
            _ => Code::Cuda,
        };
        Self::new(code, error)
    }
}

impl<T> Out<T> {
    pub fn check(&self, name: &str) -> Result<NonNull<T>> {
        self.0.ok_or_else(|| Failure::null(name))
    }

    pub fn write(&self, name: &str, value: T) -> Result {
        self.write_at(name, 0, value)
    }

    /// The caller's array reaches that far.
    pub fn write_at(&self, name: &str, index: usize, value: T) -> Result {
        // SAFETY: only a caller makes one, with a pointer that is null or can be written.
        self.check(name).map(|pointer| unsafe { pointer.add(index).write_unaligned(value) })
    }
}

/// Prints where NCCL does. A closed standard output is no error of the call's.
pub fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}
