//! The rest of NCCL 2.32's functions. Each is exported, so that none reaches NVIDIA's library with a
//! handle of ours, and each says in the last error what is missing.
//!
//! None reads its arguments, which the calling conventions of Linux allow a function to leave out.

use std::ffi::c_int;

use crate::result::{Code, Failure, run};

/// `ncclTeam_t`.
#[repr(C)]
struct Team {
    ranks: c_int,
    rank: c_int,
    stride: c_int,
}

macro_rules! refuse {
    ($($missing:literal, $result:ty = $value:expr => $($name:ident)*;)*) => {$($(
        export! {
            fn $name() -> $result {
                run(stringify!($name), || Err(Failure::usage(concat!("rankfold does not support ", $missing))));
                $value
            }
        }
    )*)*};
}

const REFUSED: Code = Code::InvalidUsage;

refuse! {
    "shrinking, growing or revoking a communicator: abort it and make a new one", Code = REFUSED =>
        ncclCommShrink ncclCommGrow ncclCommGetUniqueId ncclCommRevoke;
    "suspending a communicator's memory, or statistics of that", Code = REFUSED =>
        ncclCommSuspend ncclCommResume ncclCommMemStats;
    "a configuration for one call: use the function without it", Code = REFUSED =>
        ncclAllReduceConfig ncclBroadcastConfig ncclReduceConfig ncclAllGatherConfig ncclReduceScatterConfig
        ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig;
    "windows, or the one-sided calls on them", Code = REFUSED =>
        ncclCommWindowRegister ncclCommWindowDeregister ncclWinGetUserPtr ncclPutSignal ncclSignal ncclWaitSignal;
    "NCCL's device API", Code = REFUSED =>
        ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
        ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclCftBarrierCreateRequirement ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
        ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
    "NCCL's device API", Team = Team { ranks: 0, rank: -1, stride: 0 } =>
        ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem;
    "NCCL's device API", c_int = -1 => ncclTeamRankToLsa ncclTeamRankToWorld ncclLLA2ACalcSlots;
    "encryption", Code = REFUSED => ncclSetEncryption;
    "NCCL's parameters: its own settings are RANKFOLD_* variables", Code = REFUSED =>
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64 ncclParamDumpAll;
}

// `NCCL_DEBUG` is read at each use, so there is nothing to reset.
export! {
    fn ncclResetDebugInit() {}

    fn ncclResetDebugInitInternal() {}
}
