#pragma once
#define X_RES 4
#define X_BLOCKS 4
#define X_STAGES 3
#define X_CA 0
#define X_RES_MANY 3
#define X_WHOLE 4
