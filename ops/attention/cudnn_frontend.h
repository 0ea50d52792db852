#pragma once

// NVIDIA's header-only front end, with its calls bound to the cuDNN that is opened at first use.

#include <cudnn.h>

#include "mezzo/ops/conv/cudnn/descriptor_cuda.h"

#define cudnnBackendCreateDescriptor MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnBackendCreateDescriptor)
#define cudnnBackendDestroyDescriptor MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnBackendDestroyDescriptor)
#define cudnnBackendExecute MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnBackendExecute)
#define cudnnBackendFinalize MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnBackendFinalize)
#define cudnnBackendGetAttribute MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnBackendGetAttribute)
#define cudnnBackendSetAttribute MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnBackendSetAttribute)
#define cudnnGetErrorString MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnGetErrorString)
#define cudnnGetLastErrorString MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnGetLastErrorString)
#define cudnnGetStream MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnGetStream)
#define cudnnGetVersion MEZZO_IMPORT(::mezzo::cudnn_library(), cudnnGetVersion)

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define NV_CUDNN_FRONTEND_DISABLE_LOGGING
#include <cudnn_frontend.h>
