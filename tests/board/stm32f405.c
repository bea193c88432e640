/* The link on USART1 of an STM32F405, for QEMU. QEMU counts no cycles, so the test supplies the clock, with the
 * readings, through semihosting. Each request runs the main loop until it has received the stated number of bytes. */
#include "controller_link.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define RCC_APB2ENR REGISTER(0x40023844u)
#define USART1_SR REGISTER(0x40011000u)
#define USART1_DR REGISTER(0x40011004u)
#define USART1_BRR REGISTER(0x40011008u)
#define USART1_CR1 REGISTER(0x4001100Cu)
#define NVIC_ISER1 REGISTER(0xE000E104u)
#define NVIC_ICPR1 REGISTER(0xE000E284u)
#define CPACR REGISTER(0xE000ED88u)

enum { RXNE = 1 << 5, TXE = 1 << 7, USART1_INTERRUPT = 1 << (37 - 32) };
enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT = 0x18 };

static struct {
    uint32_t time_us;
    uint32_t received_count;
    controller_link_obs obs[CONTROLLER_N_OBS];
} request;

static struct {
    uint32_t transmitted_count;
    uint32_t drive_count;
    controller_link_action act[CONTROLLER_N_ACT];
} response;

static int call_host(int operation, uint32_t first, const void *second, uint32_t third)
{
    const uint32_t arguments[3] = { first, (uint32_t)second, third };
    register int r0 __asm__("r0") = operation;
    register const uint32_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

uint32_t controller_link_get_time_us(void) { return request.time_us; }

size_t controller_link_write(const uint8_t *bytes, size_t size)
{
    size_t count = 0;
    while (count < size && (USART1_SR & TXE)) {
        USART1_DR = bytes[count++];
        ++response.transmitted_count;
    }
    return count;
}

void controller_link_read_sensors(controller_link_obs obs[CONTROLLER_N_OBS])
{
    for (int i = 0; i < CONTROLLER_N_OBS; ++i) {
        obs[i] = request.obs[i];
    }
}

void controller_link_drive_actuators(const controller_link_action act[CONTROLLER_N_ACT])
{
    for (int i = 0; i < CONTROLLER_N_ACT; ++i) {
        response.act[i] = act[i];
    }
    ++response.drive_count;
}

__attribute__((noinline)) static void run_main_loop(void)
{
    const uint32_t requests = (uint32_t)call_host(SYS_OPEN, (uint32_t) "requests", (void *)1, 8);
    const uint32_t responses = (uint32_t)call_host(SYS_OPEN, (uint32_t) "responses", (void *)5, 9);
    RCC_APB2ENR |= 1u << 4;
    USART1_BRR = 16000000u / CONTROLLER_LINK_BAUD;
    USART1_CR1 = 0x202Cu; /* UE, RXNEIE, TE and RE */
    __asm__ volatile("cpsid i"); /* the interrupt only ends WFI */
    NVIC_ISER1 = USART1_INTERRUPT;
    controller_link_init();

    while (call_host(SYS_READ, requests, &request, sizeof request) == 0) {
        response.transmitted_count = 0;
        response.drive_count = 0;
        for (uint32_t i = 0; i < request.received_count; ++i) {
            while (NVIC_ICPR1 = USART1_INTERRUPT, !(USART1_SR & RXNE)) {
                __asm__ volatile("wfi");
            }
            controller_link_poll();
            controller_link_receive((uint8_t)USART1_DR);
        }
        controller_link_poll();
        call_host(SYS_WRITE, responses, &response, sizeof response);
    }
}

/* QEMU's RAM is initially zero, and the firmware has no initialized data. */
void handle_reset(void)
{
    CPACR |= 0xFu << 20; /* enables the FPU */
    __asm__ volatile("dsb; isb");
    run_main_loop();
    call_host(SYS_EXIT, 0, 0, 0);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[2])(void) = {
    (void (*)(void))0x20010000u, handle_reset
};
