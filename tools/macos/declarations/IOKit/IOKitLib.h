// The little of IOKit and Core Foundation that csrc/ uses, declared by us so that it compiles
// without Apple's SDK.
#pragma once

#include <mach/kern_return.h>
#include <mach/port.h>

#include <cstdint>

using CFTypeRef = const void*;
using CFTypeID = unsigned long;
using CFAllocatorRef = const struct __CFAllocator*;
using CFDictionaryRef = const struct __CFDictionary*;
using CFMutableDictionaryRef = struct __CFDictionary*;
using CFNumberRef = const struct __CFNumber*;
using CFStringRef = const struct __CFString*;
using io_iterator_t = mach_port_t;
using io_service_t = mach_port_t;

enum CFNumberType : long { kCFNumberIntType = 9 };

#define CFSTR(text) ((CFStringRef)__builtin___CFStringMakeConstantString(text))

extern "C" {
extern const CFAllocatorRef kCFAllocatorDefault;
CFTypeID CFGetTypeID(CFTypeRef object);
CFTypeID CFNumberGetTypeID();
unsigned char CFNumberGetValue(CFNumberRef number, CFNumberType type, void* value);
void CFRelease(CFTypeRef object);

CFMutableDictionaryRef IOServiceMatching(const char* name);
kern_return_t IOServiceGetMatchingServices(mach_port_t port, CFDictionaryRef matching,
                                           io_iterator_t* matches);
io_service_t IOIteratorNext(io_iterator_t iterator);
CFTypeRef IORegistryEntryCreateCFProperty(io_service_t entry, CFStringRef key,
                                          CFAllocatorRef allocator, uint32_t options);
int IOObjectRelease(io_service_t object);
}
