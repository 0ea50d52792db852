#pragma once

// The networks beyond ResNet. They are apart from mezzo.h, since many programs have classes of these names.

#include "mezzo/mezzo.h"
#include "mezzo/models/convnext.h"
#include "mezzo/models/gpt2.h"
#include "mezzo/models/llama.h"
#include "mezzo/models/vit.h"
