"""What a dying job prints, by the rule that names it."""

ERROR = r"\b(?:[a-z_]\w*\.){0,6}(?:[A-Z]\w*)?(?:Error|Exception|Exit)(?::|$)"
# These only report that something else died.
_FOLLOW_ON = (
    r"ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError|RayTaskError|BrokenPipeError"
    r"|Connection (?:reset|closed) by peer|ConnectionResetError|SignalException|SystemExit|DistNetworkError"
    r"|Caught \w+ in replica|ActorDiedError|RayActorError|killed by signal: Terminated"
)
# A sign of an earlier tier outranks one of a later, wherever it stands. Within a tier, the first line wins.
TIERS: tuple[dict[str, list[str]], ...] = (
    {
        "host-out-of-memory": [
            "OOM when allocating.{0,300}by allocator (?:mkl)?cpu",
            "oom[-_]kill", r"task \d+: Out Of Memory", r"[Ee]xceeded (?:\w+ ){0,2}memory limit",
            r"(?<!OutOf)MemoryError\b", "DefaultCPUAllocator: (?:can't allocate|not enough) memory",
            "std::bad_alloc", "node running low on memory", "Cannot allocate memory",
            "is killed by signal: Killed", "TERM_MEMLIMIT", "OOMKilled",
            "Out of memory: Kill", "paging file is too small", "using all available RAM",
        ],
        "gpu-out-of-memory": [
            "(?:CUDA|HIP|XPU|NPU|MPS backend|[Cc]uda.{0,30}|CUDA error:|HIP error:) out of memory",
            r"(?:torch|cuda)\.OutOfMemoryError", "ResourceExhaustedError(?!.*(?:No "
            "space|quota))", "OOM when allocating",
            "RESOURCE_EXHAUSTED", r"CU\w+_STATUS_ALLOC_FAILED", "CUDA_ERROR_OUT_OF_MEMORY",
            "cudaMalloc failed", "cudaErrorMemoryAllocation", "CU[Dd][Aa]? [Ff]ailure.{0,20}out of memory",
        ],
        "disk-full": [
            "No space left on device", "Disk quota exceeded", "PytorchStreamWriter failed writing",
            r"unexpected pos \d+ vs \d+", "StorageFull", "not enough space on the disk",
        ],
        "hardware-fault": [
            "uncorrectable (?:ECC|NVLink) error", r"\bXid\b.{0,40}: \d+", "fallen off the bus",
            "DUE TO NODE FAILURE", "GPU is lost", "Unable to determine the device handle",
            "GPU requires reset", "Invalid access of peer GPU memory", "uncorrectable error",
            "Memory access fault by GPU.*ECC",
        ],
        "index-out-of-range": [
            r"Assertion `(?:srcIndex <|\w*t(?:arget)? >= 0 &&|.{0,120}index out of bounds)",
            "index out of range in self", r"Target -?\d+ is out of bounds",
            r"outside the valid range of \[0", r"indices\[[\d,]+\] = -?\d+ is not in \[",
            r"index -?\d+ is out of bounds for",
        ],
        "shape-mismatch": [
            "to match target (?:batch_)?size", "must match the size of tensor", "size mismatch",
            "shapes cannot be multiplied", "is invalid for input of size",
            "[Ss]hapes .{0,80} (?:are incompatible|not aligned)", "Sizes of tensors must match",
            "must be the same as input size", "Incompatible shapes", "must have the same shape",
            r"to have \d+ channels, but got", "must match the existing size", "Dimensions must be equal",
            "expects each tensor to be equal size", "Error when checking (?:input|target)", "shape mismatch",
            r"Expected \d+-dimensional input", r"Expected \dD (?:\(unbatched\) )?(?:or|input)",
            "Expected target size", "target tensor expected", "is incompatible with the layer",
            "must have the same (?:first dimension|rank)", "that is different to the input size",
            "could not be broadcast together", "must be broadcastable", "inconsistent tensor size",
            "Dimension out of range", "Input to reshape is a tensor with", "must be equal to input_size",
        ],
        "device-mismatch": [
            "to be on the same device", r"Input type \(torch\.(?!cuda)\w+\) and weight type \(torch\.cuda",
            r"Input type \(torch\.cuda\.\w+\) and weight type \(torch\.(?!cuda)",
            "Expected object of (?:device|backend)", "must be on the same device",
            "should be either on cpu or on the same device",
            "device type tensor to numpy", "Expected a 'cuda' device type", "is on CPU, but expected",
            "Placeholder storage has not been allocated", "on different (?:GPUs|devices)",
            "must have its parameters and buffers on device",
        ],
        "dtype-mismatch": [
            "Attempting to unscale FP16", "[Ee]xpected (?:object of )?scalar type", "the same dtype",
            r"Input type \(.{1,40}\) and (?:weight|bias) type", r"not implemented for '\w+'",
            r"Found dtype \w+ but expected", "to have the same type as", "expected dtype",
            "be cast to the desired output", "scalar types: ", "unsupported ScalarType",
            "does not match type", "Expected floating point type", r"but got torch.\w+Tensor instead",
            "to have scalar type", r"was expected to be a \w+ tensor",
        ],
        "no-gradient": [
            "does not require grad and does not have a grad_fn", "got an empty parameter list",
            "No gradients provided for any variable", "No inf checks were recorded",
            "differentiated Tensors does not require grad", "No variables to optimize",
        ],
        "loss-scale-exhausted": ["loss scale already at minimum", "Minimum loss scale reached"],
        "data-loader": [
            r"Caught \w+ in (?:DataLoader worker|pin memory)", "insufficient shared memory",
            r"DataLoader worker \(pid.{0,80}(?:signal: (?!Terminated)|exited unexpectedly)",
            "unable to write to file </torch_",
        ],
        "checkpoint-unreadable": [
            "PytorchStreamReader failed", "Error while deserializing header", "Ran out of input",
            "UnpicklingError: (?!Weights only)", "Can't find a valid checkpoint", "unexpected EOF, expected",
            r"Unable to (?:synchronously )?open file \((?:truncated|file signature)",
            "invalid load key", "MetadataIncompleteBuffer", "HeaderTooLarge", "pickle data was truncated",
            "Unable to load weights from", "DataLossError", "storage has wrong (?:byte )?size",
            "invalid header or archive is corrupted",
        ],
        "version-mismatch": [
            "got an unexpected keyword argument", "cannot import name", "undefined symbol",
            r"module '[\w.]+' has no attribute", "no kernel image is available", "Weights only load failed",
            "driver on your system is too old",
            r"missing \d+ required positional argument",
            r"takes (?:from \d+ to )?\d+ positional arguments? but",
            r"No module named '(?:torch|transformers|keras|tensorflow)\w*\.", "numpy.dtype size changed",
            "compiled with different CUDA",
        ],
        "exploded": ["(?i:loss (?:has )?(?:exploded|diverged))"],
        "not-finite": [
            r"Error: .{0,60}\b(?:NaN|nan)\b", r"(?i:\bnan (?:was )?(?:detected"
            r"|encountered) in (?:the )?loss)",
            r"[Ff]ound (?:NaN|Inf)\w* in", "to satisfy the constraint Real",
            "probability tensor contains either",
            "(?i:loss is (?:nan|inf)|nan loss (?:during|detected|encountered)|Invalid loss, terminating)",
            "returned nan values", "Model diverged with loss", "gradients are Nan/Inf",
            "Tensor had (?:NaN|Inf) values",
        ],
    },
    {
        "index-out-of-range": ["device-side assert triggered"],
    },
    {
        "time-limit": [
            "DUE TO (?:TIME LIMIT|PREEMPTION|JOB REQUEUE)", "job killed: walltime", "TERM_RUNLIMIT",
        ],
        "interrupted": [r"\bKeyboardInterrupt\b"],
        "exception": [rf"^(?!.*(?:{_FOLLOW_ON}|NCCL|[Tt]imed out|DistBackend)).*?{ERROR}"],
    },
    {
        "collective-timeout": [
            "collective operation timeout", "NCCL operations have failed", "NCCL (?:error|timeout)",
            "NCCL communicator was aborted", "DistBackendError", "Socket Timeout",
            "Timed out (?:waiting|initializing)", "wait timeout after", "watchdog got stuck",
        ],
    },
    {
        "host-out-of-memory": [
            r"(?:^|\d )Killed(?: {2,}.*| *)$", r"\bSIGKILL\b",
            r"(?:exit ?code|return code|status)\W{1,5}(?:9|137)\b",
        ],
        "data-loader": [r"\bSIGBUS\b", "Bus error", r"exitcode ?: -7\b"],
    },
    {
        "killed": [
            r"\bSIG(?:TERM|ABRT|SEGV|HUP)\b", "Segmentation fault", r"exitcode ?: -\d+", "CANCELLED AT",
            "core dumped",
        ],
    },
    {
        "exception": [ERROR],
    },
)  # fmt: skip
