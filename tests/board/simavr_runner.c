/* Runs an Uno's firmware on simavr, with its UART connected to buffers. The sketch requests a reading or reports an
 * action by writing the array's address to GPIOR1 and GPIOR2, and then an event code to GPIOR0. */
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_io.h>

enum { GPIOR0 = 0x3E, GPIOR1 = 0x4A, GPIOR2 = 0x4B, CAPACITY = 1 << 16, UNUSED_RAM = 0xA5 };

struct board {
    avr_t *avr;
    avr_irq_t *uart_input;
    uint64_t cycles_per_byte, cycles_per_input, next_input_cycle, last_output_cycle;
    uint32_t input_size, input_index, output_size;
    int event;
    uint8_t input[CAPACITY], output[CAPACITY];
};

static void discard_log(avr_t *avr, const int level, const char *format, va_list values) {}

static void store_output(avr_irq_t *irq, uint32_t value, void *context)
{
    struct board *board = context;
    board->output[board->output_size++ % CAPACITY] = (uint8_t)value;
    board->last_output_cycle = board->avr->cycle;
}

static void store_event(avr_t *avr, avr_io_addr_t address, uint8_t value, void *context)
{
    ((struct board *)context)->event = value;
}

struct board *create_board(uint8_t *flash, uint32_t size, uint32_t baud)
{
    struct board *board = calloc(1, sizeof *board);
    uint32_t uart_flags = 0; /* neither print the output, nor sleep in real time */
    avr_global_logger_set(discard_log);
    avr_t *avr = board->avr = avr_make_mcu_by_name("atmega328p");
    avr_init(avr);
    avr->frequency = 16000000;
    avr_loadcode(avr, flash, size, 0);
    memset(avr->data + 0x100, UNUSED_RAM, avr->ramend + 1 - 0x100);
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &uart_flags);
    avr_irq_register_notify(avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), UART_IRQ_OUTPUT), store_output, board);
    avr_register_io_write(avr, GPIOR0, store_event, board);
    board->uart_input = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), UART_IRQ_INPUT);
    board->cycles_per_byte = 11ULL * avr->frequency / baud; /* simavr's UART takes 11 bit times for a byte */
    board->cycles_per_input = board->cycles_per_byte;
    return board;
}

void set_input_baud(struct board *board, uint32_t baud) { board->cycles_per_input = 11ULL * 16000000 / baud; }

void destroy_board(struct board *board)
{
    avr_terminate(board->avr);
    free(board->avr);
    free(board);
}

uint64_t get_cycle(struct board *board) { return board->avr->cycle; }

uint8_t *get_event_array(struct board *board)
{
    uint8_t *data = board->avr->data;
    return data + (data[GPIOR1] | data[GPIOR2] << 8);
}

/* Returns the stack's high-water mark, given the size of the static data. */
uint32_t get_max_stack_size(struct board *board, uint32_t static_size)
{
    uint32_t address = 0x100 + static_size;
    while (board->avr->data[address] == UNUSED_RAM) {
        ++address;
    }
    return board->avr->ramend + 1 - address;
}

/* The previous input must have been consumed. */
void set_input(struct board *board, const uint8_t *bytes, uint32_t size)
{
    memcpy(board->input, bytes, size);
    board->input_size = size;
    board->input_index = 0;
}

uint32_t pop_output(struct board *board, uint8_t *bytes)
{
    const uint32_t size = board->output_size;
    memcpy(bytes, board->output, size);
    board->output_size = 0;
    return size;
}

/* Returns the next event code, or -1 after a crash. Returns 0 once the input is consumed, and either `end_cycle` has
 * passed or the output has paused. */
int run_until_event(struct board *board, uint64_t end_cycle)
{
    avr_t *avr = board->avr;
    board->event = 0;
    while (!board->event) {
        if (board->input_index < board->input_size) {
            if (avr->cycle >= board->next_input_cycle) {
                avr_raise_irq(board->uart_input, board->input[board->input_index++]);
                board->next_input_cycle = avr->cycle + board->cycles_per_input;
            }
        } else if (avr->cycle >= end_cycle ||
                   (board->output_size && avr->cycle > board->last_output_cycle + 3 * board->cycles_per_byte)) {
            break;
        }
        if (avr_run(avr) != cpu_Running) {
            return -1;
        }
    }
    return board->event;
}
