struct CUstream_st;  // what CUstream and cudaStream_t point to

// Loads the kernel into the thread's current context. Load it once for each context.
int ${name}_load(${name}_kernel **kernel);

// Enqueues the kernel in the context that it was loaded into. It neither waits nor allocates.
int ${name}_launch(
$declarations);
