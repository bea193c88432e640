/* Feeds standard input to the link, as records of an operation byte, a size byte and that many bytes, and aborts if
 * the link breaks an invariant. It prints what the link did, so that the test can check the coverage. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "controller_link.h"

enum { RAW_BYTES, COMMAND, COMMIT, WAIT, READINGS, FIRMWARE_CALL, WRITE_LIMIT };

static uint32_t clock_us = 0xFFF00000u; /* it wraps early in the run */
static size_t write_limit = 1000;
static controller_link_obs readings[CONTROLLER_N_OBS];
static bool was_armed;
static unsigned long drive_count, commit_count, written_count, fault_counts[8];

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "Failed: %s\n", #condition), abort()))

uint32_t controller_link_get_time_us(void) { return clock_us; }

size_t controller_link_write(const uint8_t *bytes, size_t size)
{
    const size_t count = size < write_limit ? size : write_limit;
    const uint8_t *start = controller_link_.tx;
    CHECK(bytes >= start && bytes + size <= start + sizeof controller_link_.tx);
    written_count += count;
    return count;
}

void controller_link_read_sensors(controller_link_obs obs[CONTROLLER_N_OBS]) { memcpy(obs, readings, sizeof readings); }

void controller_link_drive_actuators(const controller_link_action act[CONTROLLER_N_ACT])
{
    CHECK(was_armed);
    for (int i = 0; i < CONTROLLER_N_ACT; ++i) {
        const controller_link_actuator_spec_ *spec = &controller_link_actuator_specs_[i];
        CHECK(act[i] >= spec->low && act[i] <= spec->high);
        CHECK(controller_link_is_armed() || act[i] == spec->fallback);
    }
    CHECK(!controller_link_is_armed() || controller_link_get_fault() == CONTROLLER_LINK_FAULT_NONE);
    ++fault_counts[controller_link_get_fault()];
    ++drive_count;
}

static void poll(void)
{
    was_armed = controller_link_is_armed();
    controller_link_poll();
}

/* ASan cannot see an overflow within the state, so the sizes are checked here, and UBSan checks the indices. */
static void receive(uint8_t byte)
{
    const controller_link_weights_ *bank = controller_link_active_bank_;
    controller_link_weights_ weights;
    if (bank) {
        memcpy(&weights, bank, sizeof weights);
    }
    was_armed = controller_link_is_armed();
    controller_link_receive(byte);
    CHECK(!bank || memcmp(&weights, bank, sizeof weights) == 0);
    CHECK(controller_link_.tx_size <= sizeof controller_link_.tx);
    CHECK(controller_link_.upload_size <= sizeof weights);
    commit_count += controller_link_active_bank_ && controller_link_active_bank_ != bank;
    poll();
}

/* Sends a valid frame with the next token, so that arbitrary payloads reach the commands. */
static void send_command(uint8_t type, const void *payload, size_t size)
{
    uint8_t message[300] = { type };
    const uint32_t token = controller_link_.token + 1;
    uint32_t crc = 0;
    memcpy(message + 1, &token, 4);
    memcpy(message + 5, payload, size);
    size += 5;
    for (size_t i = 0; i < size; ++i) {
        controller_link_update_crc_(&crc, message[i]);
    }
    memcpy(message + size, &crc, 4);
    size += 4;
    receive(0);
    for (size_t start = 0; start <= size;) {
        const size_t length = strnlen((const char *)message + start, 254);
        receive((uint8_t)(length + 1));
        for (size_t i = 0; i < length; ++i) {
            receive(message[start + i]);
        }
        start += length + (length < 254);
    }
    receive(0);
}

int main(void)
{
    uint8_t header[2];
    uint8_t data[256];
    CHECK(controller_link_init());
    while (fread(header, 1, 2, stdin) == 2 && fread(data, 1, header[1], stdin) == header[1]) {
        const size_t size = header[1];
        if (header[0] == RAW_BYTES) {
            for (size_t i = 0; i < size; ++i) {
                receive(data[i]);
            }
        } else if (header[0] == COMMAND) {
            send_command(data[0], data + 1, size - 1);
        } else if (header[0] == COMMIT) {
            const uint32_t crc = controller_link_.upload_crc;
            send_command(CONTROLLER_LINK_MESSAGE_UPLOAD_COMMIT_, &crc, 4);
        } else if (header[0] == WAIT) {
            for (size_t i = 0; i < size; ++i) {
                clock_us += data[i] * CONTROLLER_LINK_PERIOD_US / 100;
                poll();
            }
        } else if (header[0] == READINGS) {
            memcpy(readings, data, sizeof readings);
        } else if (header[0] == WRITE_LIMIT) {
            write_limit = data[0];
        } else {
            was_armed = controller_link_is_armed();
            switch (data[0] % 8) {
            case 0: controller_link_trip(); break;
            case 1: controller_link_stop(); break;
            case 2: (void)controller_link_start(); break;
            default: controller_link_clear_fault(); break;
            }
        }
    }
    printf("%lu %lu %lu", drive_count, commit_count, written_count);
    for (int fault = CONTROLLER_LINK_FAULT_HEARTBEAT; fault <= CONTROLLER_LINK_FAULT_STUCK; ++fault) {
        printf(" %lu", fault_counts[fault]);
    }
    return 0;
}
