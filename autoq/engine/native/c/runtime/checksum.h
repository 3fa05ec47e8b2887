/* CRC-32C, for which every CPU that the engine runs on has an instruction. */
#pragma once
#include <string.h>

#include "autoq.h"

#ifdef __x86_64__
#include <nmmintrin.h>
#define CRC_OF_WORD _mm_crc32_u64
#define CRC_OF_BYTE _mm_crc32_u8
#else
#include <arm_acle.h>
#define CRC_OF_WORD __crc32cd
#define CRC_OF_BYTE __crc32cb
#endif

uint32_t autoq_checksum(uint32_t so_far, const void *bytes, size_t size) {
    const unsigned char *next = bytes;
    uint64_t crc = (uint32_t)~so_far;
    for (uint64_t word; size >= sizeof word; next += sizeof word, size -= sizeof word) {
        memcpy(&word, next, sizeof word);
        crc = CRC_OF_WORD(crc, word);
    }
    for (; size; size--) crc = CRC_OF_BYTE(crc, *next++);
    return ~(uint32_t)crc;
}
