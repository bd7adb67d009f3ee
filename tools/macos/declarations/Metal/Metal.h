// The little of Metal that csrc/ uses, declared by us so that it compiles without Apple's SDK.
#pragma once

#import <Foundation/Foundation.h>

enum MTLGPUFamily : NSInteger { MTLGPUFamilyApple7 = 1007 };

struct MTLSize {
  NSUInteger width;
  NSUInteger height;
  NSUInteger depth;
};

@protocol MTLDevice
- (NSString*)name;
- (BOOL)supportsFamily:(MTLGPUFamily)family;
- (MTLSize)maxThreadsPerThreadgroup;
- (NSUInteger)maxThreadgroupMemoryLength;
- (NSUInteger)maxBufferLength;
@end

extern "C" NSArray* MTLCopyAllDevices();
